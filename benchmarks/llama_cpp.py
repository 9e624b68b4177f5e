"""Runs llama.cpp's own programs, on its Vulkan backend. `scripts/llama-cpp` gets them."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import note
from benchmarks.files import ROOT

ON_GPU = ("-ngl", 999)


def run(program: str, *arguments: object) -> str:
    places = os.pathsep.join([str(ROOT / ".venv/llama.cpp/bin"), os.environ["PATH"]])
    if not (found := shutil.which(program, path=places)):
        raise SystemExit(f"{program} is missing, and scripts/llama-cpp gets it.")
    done = subprocess.run([found, *map(str, arguments)], capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr.decode(errors='replace')[-400:]}")
    return done.stdout.decode(errors="replace")


def logits(model: Path, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The text's tokens, and the logits after the last."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ("--save-logits", "--logits-output-dir", folder)
        run("llama-debug", "-m", model, "-p", text, "-c", 512, *ON_GPU, *saving)
        stem = Path(folder, f"llamacpp-{model.stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def rates(model: Path, prefill: int, positions: list[int], steps: int, repeats: int) -> dict[str, float]:
    """Tokens/s, by "prefill" and "decode POSITION": the best repeat, with or without flash attention."""
    common = ("-m", model, *ON_GPU, "-fa", "1,0", "-r", repeats, "-o", "json")
    tests = json.loads(run("llama-bench", *common, "-p", 0, "-n", steps, "-d", ",".join(map(str, positions))))
    if prefill:
        # Its first repeats are slow, until the GPU has raised its clocks.
        tests += json.loads(run("llama-bench", *common, "-p", prefill, "-n", 0, "-r", 8 * repeats))
    if not tests[0]["gpu_info"]:
        note("llama.cpp found no GPU, so its figures are those of the CPU.")
    best: dict[str, float] = {}
    for test in tests:
        name = "prefill" if test["n_prompt"] else f"decode {test['n_depth']}"
        best[name] = max(best.get(name, 0), *test["samples_ts"])
    return best


def batch_rate(model: Path, sequences: int, prompt: int, steps: int, repeats: int) -> float:
    """The best total tokens/s in decoding."""
    sizes = ("-c", sequences * (prompt + steps + 256), "-npp", prompt, "-ntg", steps)
    counts = ("-npl", ",".join([str(sequences)] * repeats))
    options = ("-m", model, *ON_GPU, *sizes, *counts, "--output-format", "jsonl")
    printed = "".join(run("llama-batched-bench", *options, "-fa", flash) for flash in ("on", "off"))
    return float(max(json.loads(line)["speed_tg"] for line in printed.splitlines() if line.startswith("{")))
