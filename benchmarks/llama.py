"""Llama 3.2 1B's shape with random int4 weights, as a .pte and in ONNX Runtime's fused operators."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

from benchmarks.files import File
from etwgpu import exporter
from etwgpu.llm import huggingface

CONTEXT = 1024
# The prompt stays among the first rows of the embedding, and ONNX Runtime needs no others.
USED_ROWS = 1024


def config(small: bool) -> Any:
    names = (
        "num_hidden_layers hidden_size intermediate_size vocab_size num_attention_heads num_key_value_heads"
    )
    sizes = (1, 256, 512, 1024, 4, 2) if small else (16, 2048, 8192, 128256, 32, 8)
    return transformers.LlamaConfig(
        **dict(zip(names.split(), sizes)), tie_word_embeddings=True, rms_norm_eps=1e-5
    )


def prompt(small: bool) -> np.ndarray:
    """The tokens of the prefill, and one more to decode."""
    return np.random.default_rng(0).integers(USED_ROWS, size=(1, 33 if small else 513))


@torch.no_grad()
def build(settings: Any) -> Any:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(settings)
    model.to_empty(device="cpu")
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(settings)
    # Drawing a billion numbers is slow. Each matrix repeats one pool, from a place of its own.
    pool = np.random.default_rng(0).uniform(-0.02, 0.02, (32771, 32)).astype(np.float32)
    for number, weight in enumerate(model.parameters()):
        values = (
            torch.from_numpy(np.roll(pool, 211 * number, 0)).flatten()
            if weight.dim() == 2
            else weight.new_ones(weight.shape)
        )
        for piece in weight.view(-1).split(len(values)):
            piece.copy_(values[: len(piece)])
    return model.eval()


def write(file: File, path: Path) -> None:
    """A .pte's model is named `llama-CONTEXT`. The `npz` has the prompt, and eager's last two logits."""
    model = build(config(file.small))
    if file.kind == "pte":
        context = int(file.model.removeprefix("llama-"))
        huggingface.export(model, context, "int4", file.precision).save(path)
        return
    ids = torch.from_numpy(prompt(file.small))
    quantized = exporter.trace(model, (ids,), {"use_cache": False, "logits_to_keep": 2}, quantize="int4")
    if file.kind == "npz":
        logits = quantized.module()(ids, use_cache=False, logits_to_keep=2).logits[0]
        np.savez(path, x=ids.numpy(), y=logits.numpy())
    else:
        dtype = np.float16 if file.precision == "f16" else np.float32
        onnx.save(_fused(model, quantized.state_dict, dtype), path)


def _fused(model: Any, weights: dict[str, torch.Tensor], dtype: Any) -> onnx.ModelProto:
    settings = model.config
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = []
    constants = []

    def constant(array: Any) -> str:
        constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(constants)}"))
        return constants[-1].name

    def node(
        op: str, *inputs: str, outputs: Any = None, domain: str = "com.microsoft", **attributes: Any
    ) -> str:
        outputs = outputs or [f"value{len(nodes)}"]
        nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def quantized(names: Any) -> list[torch.Tensor]:
        return [
            torch.cat([weights[f"{name}.weight_{part}"] for name in names]) for part in ("codes", "scales")
        ]

    def linear(x: str, *names: str, outputs: Any = None) -> str:
        codes, scales = quantized(names)
        rows, depth = codes.shape
        digits = (codes + 8).view(torch.uint8)
        packed = (digits[:, ::2] | digits[:, 1::2] << 4).view(rows, -1, 16)
        parts = constant(packed), constant(scales.numpy().astype(dtype).ravel())
        return node("MatMulNBits", x, *parts, outputs=outputs, K=depth, N=rows, bits=4, block_size=32)

    def added_and_normed(stream: str, branch: str) -> tuple[str, str]:
        outputs = [f"value{len(nodes)}", "", "", f"sum{len(nodes)}"]
        return outputs[3], node(
            "SkipSimplifiedLayerNormalization", stream, branch, one, outputs=outputs, epsilon=1e-5
        )

    tied = next(name for name in ("lm_head", "model.embed_tokens") if f"{name}.weight_codes" in weights)
    codes, scales = (part[:USED_ROWS] for part in quantized([tied]))
    table = constant((codes * scales.repeat_interleave(32, 1)).numpy().astype(dtype))
    angles = np.outer(np.arange(CONTEXT), model.model.rotary_emb.inv_freq)
    cos, sin, one = (
        constant(x.astype(dtype)) for x in (np.cos(angles), np.sin(angles), np.ones(settings.hidden_size))
    )
    stream = node("Gather", table, "ids", domain="")
    x = node("SimplifiedLayerNormalization", stream, one, domain="", axis=-1, epsilon=1e-5)
    heads = {"num_heads": settings.num_attention_heads, "kv_num_heads": settings.num_key_value_heads}
    caches = [f"{part}{n}" for n in range(settings.num_hidden_layers) for part in "kv"]
    for n in range(settings.num_hidden_layers):
        layer = f"model.layers.{n}"
        outputs = [f"attended{n}", f"new_k{n}", f"new_v{n}"]
        qkv = linear(x, *(f"{layer}.self_attn.{part}_proj" for part in "qkv"))
        inputs = qkv, "", "", f"k{n}", f"v{n}", "last", "total", cos, sin
        attended = node("GroupQueryAttention", *inputs, outputs=outputs, do_rotary=1, **heads)
        stream, x = added_and_normed(stream, linear(attended, f"{layer}.self_attn.o_proj"))
        gate, up = (linear(x, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        gated = node("Mul", node("QuickGelu", gate, alpha=1.0), up, domain="")
        stream, x = added_and_normed(stream, linear(gated, f"{layer}.mlp.down_proj"))
    last = node("Slice", x, constant([-1]), constant([1 << 30]), constant([1]), domain="")
    linear(last, tied, outputs=["logits"])

    value = helper.make_tensor_value_info
    cache = cache_shape(settings)
    inputs = [
        value(name, TensorProto.INT32, shape)
        for name, shape in (("ids", [1, "n"]), ("last", [1]), ("total", []))
    ]
    inputs += [value(name, kind, cache) for name in caches]
    outputs = [
        value("logits", kind, [1, 1, settings.vocab_size]),
        *(value(f"new_{c}", kind, cache) for c in caches),
    ]
    graph = helper.make_graph(nodes, "llama", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def cache_shape(settings: Any) -> list[int]:
    return [1, settings.num_key_value_heads, CONTEXT, settings.hidden_size // settings.num_attention_heads]
