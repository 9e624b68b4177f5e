"""Hugging Face checkpoints as people save them, in each form that an export can give their weights."""

import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from executorch.exir._serialize._program import deserialize_pte_binary

import etwgpu
from etwgpu import exporter
from etwgpu.llm import room, sources
from etwgpu.llm.export import rounding
from etwgpu.llm.recipe import Recipe
from etwgpu.runtime.gpu.device import get_device
from etwgpu.testing.tolerance import relative_error
from tests.gguf_files import kind
from tests.language_models import assert_follows, exported, random_model, saved
from tests.llm.test_families import FAMILIES


@pytest.fixture
def folder(tmp_path):
    """Of three shards."""
    return saved(random_model("llama", num_hidden_layers=1), tmp_path / "model", max_shard_size=150_000)


def weight_bytes(program):
    constants = program.method().sole_executable.graph.constants
    return sum(spec.type.dtype.itemsize * np.prod(spec.type.shape) for spec in constants)


def test_executorch_reads_the_file(llama):
    program = deserialize_pte_binary(llama[1]).program
    assert [plan.name for plan in program.execution_plan] == ["forward", "step", "get_max_context_len"]
    assert len(program.execution_plan[0].delegates) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["shards", "bin"])
def test_weights_keep_their_dtype(form, dtype, tmp_path):
    eager = random_model("qwen2", tie_word_embeddings=True)
    for weight in eager.parameters():
        weight.copy_(weight.to(dtype))
    folder = saved(eager, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    weights = {name: weight.to(dtype) for name, weight in eager.state_dict().items()}
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        eager.save_pretrained(folder, state_dict=weights, max_shard_size=50_000)
    with etwgpu.load(exported(folder)) as program:
        assert_follows(program, eager)
        assert weight_bytes(program) < 2.01 * eager.num_parameters()


@pytest.mark.slow
def test_half_precision_halves_the_weights_and_the_cache(tmp_path):
    eager = random_model("llama", num_hidden_layers=1)
    with etwgpu.load(exported(saved(eager, tmp_path / "model"), precision="f16")) as program:
        assert_follows(program, eager, 1e-2)
        assert weight_bytes(program) < 2.02 * eager.num_parameters()
        assert {s.type.dtype.name for s in program.method().sole_executable.graph.states} == {"float16"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("quantize", ["int4", "int8-weights"])
def test_quantized_weights_and_experts_of_two_values_lose_nothing(quantize, family, tmp_path):
    eager = random_model(family, **FAMILIES[family] | {"num_hidden_layers": 1})
    matrices = [
        weight
        for name, weight in eager.named_parameters()
        if weight.dim() > 1 and not name.endswith(("bias", "gate.weight", "router.weight"))
    ]
    for weight in matrices:
        weight.copy_(weight.sign() * 127.5 / 1024)
    folder = saved(eager, tmp_path / "model")
    if quantize == "int8-weights":
        # The largest magnitude is 127.5 steps, which rounds to a code.
        for weight in matrices:
            weight.copy_(torch.where(weight > 0, 127, -128) / 1024)
    with etwgpu.load(exported(folder, quantize=quantize)) as program:
        assert_follows(program, eager, cuts=(0, 13, 14))
        assert weight_bytes(program) < (0.9 if quantize == "int4" else 1.2) * eager.num_parameters()


@pytest.mark.slow
def test_8da4w_is_that_of_an_ordinary_export(tmp_path):
    eager = random_model("llama", num_hidden_layers=1)
    ids = torch.randint(300, (1, 9))
    with etwgpu.load(exported(saved(eager, tmp_path / "model"), quantize="8da4w")) as program:
        traced = exporter.trace(eager, (ids,), {"use_cache": False}, quantize="8da4w")
        expected = traced.module()(ids, use_cache=False).logits[:, -1]
        assert relative_error(program(ids, torch.arange(9)), expected) < 1e-4


def test_the_search_for_scales_beats_ggufs_rounding_at_the_same_bits():
    rows = np.random.default_rng(0).standard_t(5, (64, 512)).astype(np.float32)
    rows[0], rows[1], rows[2, :32] = 0, np.abs(rows[1]) + 1, 3
    codes, units, subscales = rounding.searched(rows, 4)
    scale, offset = np.moveaxis(subscales * units, -1, 0).repeat(32, -1)
    plain = gguf.dequantize(gguf.quantize(rows, kind("Q4_0")), kind("Q4_0"))
    error = codes * scale + offset - rows
    assert codes.max() == 15 and not error[0].any()
    assert np.linalg.norm(error) < 0.85 * np.linalg.norm(plain - rows)


@pytest.mark.slow
def test_mxfp4_experts_in_safetensors(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    eager = random_model("gpt_oss", **FAMILIES["gpt_oss"])
    packed = {}
    for name, weight in eager.state_dict().items():
        if name.endswith("_proj"):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            packed[f"{name}_blocks"] = codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            packed[f"{name}_scales"] = scales = torch.randint(121, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(codes, scales))
        else:
            packed[name] = weight
    folder = saved(eager, tmp_path / "model")
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    configured(quantization_config={"quant_method": "mxfp4"})(folder)
    with etwgpu.load(exported(folder)) as program:
        assert_follows(program, eager)


def configured(**settings):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return change


def rewritten(change):
    def rewrite(folder):
        path = max(folder.glob("*.safetensors"))
        path.write_bytes(change(path.read_bytes()))

    return rewrite


DAMAGES = {
    "cut": (rewritten(lambda data: data[:-1]), "safetensors is cut short or damaged"),
    "a damaged header": (rewritten(lambda data: data[:9] + b"?" + data[10:]), "cut short or damaged"),
    "a missing shard": (lambda folder: max(folder.glob("*.safetensors")).unlink(), "lacks the shard model-"),
    "no index": (lambda folder: next(folder.glob("*.index.json")).unlink(), "has no weights"),
    "GPTQ": (configured(quantization_config={"quant_method": "gptq", "bits": 4}), "quantized with gptq"),
    "AWQ": (configured(quantization_config={"quant_method": "awq", "bits": 4}), "quantized with awq"),
    "another width": (configured(intermediate_size=96), r"as \[128, 64\], but its config needs \[96, 64\]"),
    "more layers": (configured(num_hidden_layers=2), "lacks the weight model.layers.1"),
    "an unknown architecture": (configured(model_type="tomorrow"), "tomorrow"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_checkpoint_gets_one_sentence_before_the_weights_are_written(damage, folder):
    change, message = DAMAGES[damage]
    change(folder)
    said = []
    with pytest.raises(etwgpu.Error, match=message) as caught:
        sources.export(Recipe(str(folder), context=8), folder.with_name("out"), said.append)
    assert "\n" not in str(caught.value) and "Exporting" not in str(said)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_model_too_large_for_the_disk_or_the_gpu_is_refused(folder, monkeypatch):
    with pytest.raises(etwgpu.DeviceError, match="takes 2,000.0 GB with its cache"):
        room.require(get_device(), 2 * 10**12)
    room.require(get_device(), 10**8)
    full = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(etwgpu.ExportError, match="has only 0 MB free"):
        exported(folder, context=8)


def test_an_interrupted_export_leaves_the_earlier_one_whole(folder, monkeypatch):
    program = exported(folder, context=8)
    before = {path: path.read_bytes() for path in program.parent.iterdir()}

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(rounding, "searched", interrupt)
    with pytest.raises(KeyboardInterrupt):
        exported(folder, context=8, quantize="int4")
    assert {path: path.read_bytes() for path in program.parent.iterdir()} == before


@pytest.mark.parametrize("differ", [False, True])
def test_weights_that_the_config_ties_are_stored_once_unless_they_differ(differ, tmp_path):
    eager = random_model("llama", num_hidden_layers=1, tie_word_embeddings=False)
    eager.lm_head.weight.copy_(eager.model.embed_tokens.weight)
    eager.lm_head.weight[-1] += differ
    config = saved(eager, tmp_path / "model") / "config.json"
    config.write_text(
        config.read_text().replace('"tie_word_embeddings": false', '"tie_word_embeddings": true')
    )
    with etwgpu.load(exported(config.parent), lazy=True) as program:
        assert_follows(program, eager, cuts=(0, 5, 6))
        keys = [constant.key for constant in program.method().sole_executable.graph.constants]
    assert ("lm_head.weight/0" in keys) == differ
