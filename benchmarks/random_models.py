"""Language models of published shapes with random weights, as a Hugging Face folder or a GGUF file."""

import itertools
import json
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

from benchmarks.files import File
from etwgpu.llm import layout, sources
from etwgpu.llm.recipe import Recipe

_SIZES = "num_hidden_layers hidden_size intermediate_size vocab_size num_attention_heads num_key_value_heads"
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "head_dim": 128}
# The model type, the sizes, and further settings.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "135m": ("llama", (30, 576, 1536, 49152, 9, 3), {"tie_word_embeddings": True}),
    "1b": ("llama", (16, 2048, 8192, 128256, 32, 8), {"tie_word_embeddings": True}),
    "8b": ("llama", (32, 4096, 14336, 128256, 32, 8), {}),
    # A quarter of the 48 layers.
    "experts": ("qwen3_moe", (12, 2048, 768, 151936, 32, 4), _EXPERTS),
}
CONTEXT = 8192
SHARD_BYTES = 2 << 30
END = "<|endoftext|>"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
Q4_0 = gguf.GGMLQuantizationType.Q4_0
# Drawing billions of numbers is slow. Each matrix repeats one pool of blocks, from a place of its own.
_POOL = np.random.default_rng(0).uniform(-0.02, 0.02, (32771, 32)).astype(np.float32)


def config(shape: str, small: bool) -> Any:
    kind, sizes, more = SHAPES[shape]
    settings = dict(zip(_SIZES.split(), (2, 256, 256, 1024, 4, 2) if small else sizes)) | more
    if "num_experts" in more:
        settings["moe_intermediate_size"] = settings["intermediate_size"]
    ids = {"bos_token_id": None, "eos_token_id": settings["vocab_size"] - 1}
    return transformers.AutoConfig.for_model(
        kind, **settings, **ids, max_position_embeddings=32768, rms_norm_eps=1e-5, dtype="bfloat16"
    )


def write(file: File, path: Path) -> None:
    """A `pte` is exported from the `gguf`, which must be there."""
    settings = config(file.model, file.small)
    if file.kind == "pte":
        source = replace(file, kind="gguf", precision="q4_0").path
        recipe = Recipe(str(source), precision=file.precision, context=CONTEXT)
        sources.export(recipe, path.parent, lambda line: None)
        path.with_name(layout.PROGRAM).rename(path)
    else:
        (_write_gguf if file.kind == "gguf" else _write_folder)(settings, _shapes(settings), path)


def bytes_of_a_step(shape: str, small: bool, position: int) -> float:
    """What decoding a token must read: the matrices in Q4_0, and a cache in float16."""
    settings = config(shape, small)
    weights = 0.0
    for name, sizes in _shapes(settings).items():
        if ".experts." in name:
            weights += math.prod(sizes) * settings.num_experts_per_tok / settings.num_experts
        elif "embed" not in name or settings.tie_word_embeddings:
            weights += math.prod(sizes)
    cache = 2 * settings.num_hidden_layers * settings.num_key_value_heads * settings.head_dim * position
    return float(weights * 18 / 32 + 2 * cache)


def _shapes(settings: Any) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def _vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Tokens and merges. As in Llama 3, most tokens have several merges, which makes it as slow to load."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = "Ġetaoinshrdlucmfwyp"
    words = ("".join(word) for length in (2, 3, 4, 5) for word in itertools.product(letters, repeat=length))
    tokens += itertools.islice(words, size - len(tokens) - 1)
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, min(len(token), 3))]
    return [*tokens, END], merges


def _repeated(pool: np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
    blocks = np.roll(pool, zlib.crc32(name.encode()), 0)
    return np.resize(blocks, (*shape[:-1], shape[-1] // 32 * pool.shape[1]))


def _write_folder(settings: Any, shapes: dict[str, tuple[int, ...]], folder: Path) -> None:
    settings.save_pretrained(folder)
    tokens, merges = _vocabulary(settings.vocab_size)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(tokens)}, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, eos_token=END
    )
    tokenizer.save_pretrained(folder)

    pool = torch.from_numpy(_POOL).bfloat16().view(torch.int16).numpy()

    def weight(name: str) -> torch.Tensor:
        if len(shapes[name]) == 1:
            return torch.ones(shapes[name], dtype=torch.bfloat16)
        return torch.from_numpy(_repeated(pool, name, shapes[name])).view(torch.bfloat16)

    ends = itertools.accumulate(2 * np.prod(shape) for shape in shapes.values())
    homes = {name: f"model-{end // SHARD_BYTES}.safetensors" for name, end in zip(shapes, ends)}
    for shard, names in itertools.groupby(homes, homes.get):
        safetensors.torch.save_file({name: weight(name) for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _write_gguf(settings: Any, shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    """All matrices are Q4_0, but for the routers."""
    has_experts = settings.model_type == "qwen3_moe"
    architecture = gguf.MODEL_ARCH.QWEN3MOE if has_experts else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, settings, has_experts)
    names = gguf.get_tensor_name_map(architecture, settings.num_hidden_layers)
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("gate_up_proj"):
            half = (shape[0], shape[1] // 2, shape[2])
            tensors |= {names.get_name(name.replace("gate_up", part)): half for part in ("gate", "up")}
        else:
            tensors[names.get_name(name.removesuffix(".weight"))] = shape

    blocks = gguf.quantize(_POOL, Q4_0)

    def is_quantized(name: str) -> bool:
        return len(tensors[name]) > 1 and not name.endswith("gate_inp")

    for name, shape in tensors.items():
        kind = Q4_0 if is_quantized(name) else gguf.GGMLQuantizationType.F32
        nbytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in tensors.items():
        if len(shape) == 1:
            writer.write_tensor_data(np.ones(shape, np.float32))
        else:
            # A router that is sure of its choice lets the last chosen expert, which may be any, count little.
            writer.write_tensor_data(_repeated(blocks if is_quantized(name) else 8 * _POOL, name, shape))
    writer.close()


def _describe(writer: gguf.GGUFWriter, settings: Any, has_experts: bool) -> None:
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_context_length(settings.max_position_embeddings)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_feed_forward_length(settings.intermediate_size)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(settings.num_key_value_heads)
    writer.add_key_length(settings.head_dim)
    writer.add_value_length(settings.head_dim)
    writer.add_layer_norm_rms_eps(settings.rms_norm_eps)
    if has_experts:
        writer.add_expert_count(settings.num_experts)
        writer.add_expert_used_count(settings.num_experts_per_tok)
        writer.add_expert_feed_forward_length(settings.moe_intermediate_size)
    tokens, merges = _vocabulary(settings.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * (len(tokens) - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(len(tokens) - 1)
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
