"""transformers' config for the metadata of a GGUF file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from etwgpu.errors import ExportError
from etwgpu.llm.export.gguf_files.header import Contents
from etwgpu.llm.export.stored import Stored


class Convention(NamedTuple):
    """How llama.cpp writes an architecture. Nothing in a file says so."""

    model_type: str
    # The two halves of each head's queries and keys are interleaved.
    interleaved_rope: bool = False
    # A norm's weight has 1 added.
    shifted_norms: bool = False


# Those in `GGUF_CONFIG_ARCHS` need no row: transformers has all of their conversion.
CONVENTIONS = {
    "gemma": Convention("gemma", shifted_norms=True),
    "gemma2": Convention("gemma2", shifted_norms=True),
    "gemma3": Convention("gemma3_text", shifted_norms=True),
    "gpt-oss": Convention("gpt_oss"),
    "gpt2": Convention("gpt2"),
    "granite": Convention("granite", interleaved_rope=True),
    "llama": Convention("llama", interleaved_rope=True),
    "mamba": Convention("mamba"),
    "phi3": Convention("phi3"),
    "qwen2": Convention("qwen2"),
    "qwen2moe": Convention("qwen2_moe"),
    "qwen3": Convention("qwen3"),
    "qwen3moe": Convention("qwen3_moe"),
    "smollm3": Convention("smollm3", interleaved_rope=True),
    "starcoder2": Convention("starcoder2"),
}
# Keys that transformers' tables leave out, so that a config's default would stand in for them.
_MORE_KEYS = {
    "attention.key_length": "head_dim",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "context_length": "max_position_embeddings",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Tensors that belong to the config.
FREQUENCY_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
ROPE_TENSORS = (FREQUENCY_DIVISORS, *_LONGROPE)
# By their layers: the two Gemmas of 27B, which alone scale queries by the model's width over its heads.
_SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}


def config_of(source: str, contents: Contents) -> Any:
    metadata, tensors = contents
    architecture = metadata["general.architecture"]
    if architecture not in CONVENTIONS and architecture not in GGUF_CONFIG_ARCHS:
        known = ", ".join(sorted({*CONVENTIONS, *GGUF_CONFIG_ARCHS}))
        raise ExportError(
            f"{source} has the architecture {architecture}, but as GGUF etwgpu reads only {known}: "
            "use the model's Hugging Face checkpoint."
        )
    vocabulary = tensors["token_embd.weight"].shape[0]
    if architecture in GGUF_CONFIG_ARCHS:
        settings = get_gguf_config(metadata | {"tokenizer.ggml.tokens": vocabulary}, tuple(tensors))
    else:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        settings = _settings(architecture, own, tensors) | {"vocab_size": vocabulary}
    # Each layer has tensors, which bounds the work that a damaged count can cause.
    if not 0 < metadata[f"{architecture}.block_count"] < len(tensors):
        raise ValueError("it has more layers than tensors")
    return transformers.AutoConfig.for_model(**settings)


def _settings(architecture: str, own: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Any]:
    model_type = CONVENTIONS[architecture].model_type
    table = GGUF_CONFIG_MAPPING.get(architecture) or GGUF_CONFIG_MAPPING.get(model_type)
    keys = _MORE_KEYS | (table or GGUF_CONFIG_MAPPING["llama"])
    settings = {
        "model_type": model_type,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "final_logit_softcapping": None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **GGUF_CONFIG_DEFAULTS_MAPPING.get(model_type, {}),
        **{name: own[key] for key, name in keys.items() if name and key in own},
    }
    if architecture == "mamba":
        return settings | {"expand": own["ssm.inner_size"] // own["embedding_length"]}
    if architecture == "gpt2":
        return settings | {"n_positions": own["context_length"], "n_inner": own["feed_forward_length"]}
    if architecture == "llama" and own.get("expert_count"):
        settings["model_type"] = "mixtral"
    heads = own["attention.head_count"]
    width = own["embedding_length"] // heads
    head_dim = settings.setdefault("head_dim", width)
    settings.setdefault("num_key_value_heads", heads)
    settings.pop("rope_theta", None)
    if architecture in ("gemma2", "gemma3"):
        by_width = (architecture, own["block_count"]) in _SCALED_BY_WIDTH
        settings["query_pre_attn_scalar"] = width if by_width else head_dim
    if architecture in ("gemma3", "gpt-oss", "phi3"):
        settings["sliding_window"] = own.get("attention.sliding_window") or None
    return settings | _rope(architecture, own, tensors, head_dim)


def _rope(
    architecture: str, own: Mapping[str, Any], tensors: Mapping[str, Stored], head_dim: int
) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    settings: dict[str, Any] = {"rope_parameters": rope}
    if own.get("rope.scaling.type", "none") != "none":
        rope |= {name: own[key] for key, name in _SCALING_KEYS.items() if key in own}
    if _LONGROPE.keys() <= tensors.keys():
        rope |= {name: tensors[key].whole().tolist() for key, name in _LONGROPE.items()}
        rope["rope_type"] = "longrope"
        settings["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    if (rotated := own.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    if architecture == "gpt-oss" and rope["rope_type"] == "yarn":
        rope["truncate"] = False
    if architecture == "gemma3":
        sliding = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10000.0)}
        settings["rope_parameters"] = {"full_attention": rope, "sliding_attention": sliding}
    return settings


@torch.inference_mode()
def divide_frequencies(model: Any, divisors: torch.Tensor) -> None:
    """Llama 3's scaling of RoPE comes as a tensor."""
    for name, frequencies in model.named_buffers():
        if name.endswith("inv_freq"):
            frequencies /= divisors
