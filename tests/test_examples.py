import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from torch.export import Dim

import etwgpu

ROOT = Path(__file__).parents[1]


def python(*args, fails=False, **env):
    command, env = [sys.executable, *map(str, args)], {**os.environ, **env}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr if fails else done.stdout


@pytest.mark.slow
def test_the_demo_finds_the_sentence_that_answers_the_question():
    output = python("examples/search.py", "How do I bake bread?")
    assert re.search(r"bake bread\?\n +\S+ +Knead the dough", output)
    assert float(re.search(r"eager PyTorch: (\S+)", output)[1]) < 1e-4
    assert "0 ops on the CPU" in output


@pytest.fixture
def local_ray(tmp_path):
    """An environment in which Ray stays on the loopback address."""
    # Without this file it asks cloud metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return local | dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))


@pytest.mark.slow
def test_ray_serve_answers_from_two_replicas(chatty, local_ray, tmp_path):
    def answer(stream):
        asked = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "temperature": 0}
        got = client.chat.completions.create(model="smol", stream=stream, **asked)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in got)
        return got.choices[0].message.content

    with etwgpu.LanguageModel(chatty[0]) as model:
        model.save(tmp_path / "smol")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "examples/ray_serve.py", tmp_path / "smol", "--replicas=2", f"--port={port}"]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | local_ray, stdout=subprocess.PIPE, text=True
    ) as ray:
        try:
            said = next(line for line in ray.stdout if line.startswith("Serving"))
            client = openai.OpenAI(base_url=said.split()[-1], api_key="none", max_retries=0)
            with ThreadPoolExecutor(8) as pool:
                assert set(pool.map(answer, [False, True] * 8)) == {chatty[1]("<u>Hi<a>", 20)}
            assert "2 replicas" in said
        finally:
            ray.terminate()
            ray.communicate()


@pytest.mark.slow
def test_ray_data_predicts_every_row_in_order(local_ray, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Softmax(1)), torch.randn(101, 6)
    etwgpu.export(model, (x,), dynamic_shapes=[{0: Dim.DYNAMIC}]).save(tmp_path / "model.pte")
    np.save(tmp_path / "x.npy", x)
    files = (tmp_path / name for name in ("model.pte", "x.npy", "y.npy"))
    python("examples/ray_data.py", *files, "--batch-size", 16, **local_ray)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).detach(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("benchmarks --models minilm --runners etwgpu", "MiniLM"),
        ("benchmarks.kernels --no-cuda", "Attention 1x1500"),
        ("benchmarks.quantized", "Int4 GEMV"),
        ("benchmarks.llm", "etwgpu"),
        ("benchmarks.decode --models experts", "Qwen3-30B-A3B"),
        ("benchmarks.first_token --models 135m 1b --repeats 1", "SmolLM2"),
        ("benchmarks.compiled --models bert --precisions f16", "BERT-base"),
        ("benchmarks.speech --no-compile", "As it comes"),
        ("benchmarks.web --models minilm --calls 1", "MiniLM"),
        ("benchmarks.web_chat", "onnxruntime-web"),
        ("benchmarks.device", "One-op program"),
        ("benchmarks.dynamic --models minilm", "MiniLM"),
        ("benchmarks.memory --models minilm", "MiniLM"),
        ("benchmarks.startup --runners etwgpu --repeats 1", "200 layers"),
    ],
)
def test_a_benchmark_prints_a_table(command, row):
    assert re.search(rf"\| {row}.*\| +\d", python("-m", *command.split(), "--small"))


# Python imports a `sitecustomize` at its start, so this reaches a benchmark's own processes too.
WRONG_RESULTS = """
import numpy as np
from etwgpu.runtime.player.player import Pending

def wrong(self, right=Pending.result):
    results = right(self)
    for result in results:
        if isinstance(result, np.ndarray) and result.dtype.kind == "f":
            result *= 1.5
    return results

Pending.result = wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "benchmarks --models minilm --runners etwgpu",
        "benchmarks.kernels --no-cuda --cases f16",
        "benchmarks.quantized",
        "benchmarks.device",
        "benchmarks.dynamic --models minilm",
        "benchmarks.memory --models minilm",
        "benchmarks.startup --runners etwgpu --repeats 1 --models stack20",
    ],
)
def test_a_benchmark_fails_on_a_wrong_result(command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_RESULTS)
    path = os.pathsep.join(map(str, (tmp_path, ROOT)))
    output = python("-m", *command.split(), "--small", fails=True, PYTHONPATH=path)
    assert re.search(r"the result is wrong|\(error \de[-+]0[01]\)", output), output
