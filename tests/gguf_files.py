"""Writes transformers' models as GGUF files. A slow test shows that llama.cpp reads the same model."""

import functools
import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers

from tests.language_models import TEMPLATE

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# For each key, the settings of a config that give it. The first that is set counts.
KEYS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_epsilon norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attention.value_length": "head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "n_inner intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "state_size linear_key_head_dim",
    "ssm.time_step_rank": "time_step_rank linear_num_value_heads",
}


def kind(name):
    return gguf.GGMLQuantizationType[name]


@functools.cache
def _blocks(name):
    """Random bytes that are a block of finite weights, and the largest weight of each."""
    size = gguf.GGML_QUANT_SIZES[kind(name)][1]
    blocks = np.random.default_rng(0).integers(256, size=(8000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind(name))).max(axis=1)
    return blocks[np.isfinite(largest)], largest[np.isfinite(largest)]


def random_rows(name, shape, low=0.05, high=0.8, seed=0):
    """The bytes of a tensor in a block format. Each block's largest weight is between `low` and `high`."""
    blocks, largest = _blocks(name)
    count = np.prod(shape) // gguf.GGML_QUANT_SIZES[kind(name)][0]
    chosen = np.random.default_rng(seed).choice(blocks[(low < largest) & (largest < high)], count)
    return chosen.reshape(*shape[:-1], -1)


def byte_tokenizer(size):
    """All bytes, some pairs of letters, and a token that ends a turn."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "Ġeta1" for b in "abcdefghijklmno12"][: size - len(alphabet) - 1]
    vocabulary = {text: n for n, text in enumerate([*alphabet, *map("".join, merges)])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, eos_token="<|im_end|>"
    )


def write(model, path, tokenizer=None, encode=None, metadata=(), **options):
    """Gives the first file. `encode` may turn a name and an array into the bytes and the format to store."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    own = {f"{architecture}.{key}": value for key, value in _metadata(model.config, architecture).items()}
    vocabulary = _vocabulary(tokenizer or byte_tokenizer(model.config.vocab_size))
    for key, value in (own | vocabulary | dict(metadata)).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in _tensors(model, architecture).items():
        array = tensor.detach().contiguous().numpy()
        data, format = (encode and encode(name, array)) or (array, None)
        writer.add_tensor(name, data, raw_dtype=format and kind(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def load_weights(model, path):
    """Gives a Llama the dequantized weights of a file."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight in model.named_parameters():
        tensor = tensors[names.get_name(name, (".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            weight.data[_interleaved(torch.arange(len(weight)), model.config.head_dim)] = values
        else:
            weight.data.copy_(values)


def _vocabulary(tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [
            int(gguf.TokenType["CONTROL" if n in added else "NORMAL"]) for n in range(len(tokens))
        ],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id or tokenizer.eos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return named | {"tokenizer.chat_template": tokenizer.chat_template}


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _metadata(config, architecture):
    found = {}
    for key, names in KEYS.items():
        if values := [value for name in names.split() if (value := getattr(config, name, None))]:
            found[key] = values[0]
    rope = getattr(config, "rope_parameters", None) or {}
    if architecture == "gemma3":
        found["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if rope:
        found["rope.dimension_count"] = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
        found["rope.freq_base"] = float(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") in ("longrope", "yarn"):
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "longrope":
        original = rope["original_max_position_embeddings"]
        growth = np.log(config.max_position_embeddings / original) / np.log(original)
        found["rope.scaling.attn_factor"] = float(np.sqrt(1 + growth))
    if architecture == "gpt-oss":
        found["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "lfm2":
        heads = config.num_key_value_heads
        found["attention.head_count_kv"] = [heads * (kind != "conv") for kind in config.layer_types]
    if architecture == "mamba":
        found |= {"attention.head_count": 0, "attention.head_count_kv": 0, "feed_forward_length": 0}
        found |= {"context_length": 1 << 20, "ssm.inner_size": config.intermediate_size}
    if architecture.startswith("qwen35"):
        found["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        found["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        found["rope.dimension_sections"] = [11, 11, 10, 0]
    return found


def _tensors(model, architecture):
    config = model.config
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = _rope_tensors(model)
    for own, tensor in model.named_parameters():
        layer = next((f"blk.{part}" for part in own.split(".") if part.isdigit()), "")
        if ".experts." in own:
            tensors |= {f"{layer}.{name}": x for name, x in _experts(own, tensor, architecture).items()}
            continue
        own = own.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
        name = names.get_name(own, (".weight", ".bias"))
        tensors[name] = _rearranged(name, tensor, architecture, config)
    return tensors


def _rope_tensors(model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ("short", "long")}
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, model.config.head_dim, 2) / model.config.head_dim)
        return {"rope_freqs.weight": plain / model.model.rotary_emb.inv_freq}
    return {}


def _experts(name, tensor, architecture):
    suffix = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and suffix == "weight":
        tensor = tensor.mT
    if "down_proj" in name:
        return {f"ffn_down_exps.{suffix}": tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
    return {f"ffn_gate_exps.{suffix}": gate, f"ffn_up_exps.{suffix}": up}


def _rearranged(name, tensor, architecture, config):
    if architecture.startswith("qwen35"):
        tensor = _value_heads_tiled(name, tensor, config)
    if architecture in ("llama", "granite", "smollm3") and ("attn_q." in name or "attn_k." in name):
        return _interleaved(tensor, _head_dim(config))
    if architecture.startswith(("gemma", "qwen35")) and name.endswith("norm.weight") and "ssm" not in name:
        return tensor + 1
    if architecture == "gpt2" and name.startswith("blk") and tensor.dim() == 2:
        return tensor.T
    if name.endswith("ssm_a"):
        return -tensor.exp()
    return tensor.squeeze()


def _interleaved(rows, head_dim):
    first, second = rows.unflatten(0, (-1, head_dim)).chunk(2, 1)
    return torch.stack([first, second], 2).flatten(0, 2)


def _value_heads_tiled(name, tensor, config):
    """First each key head's first value head, then each one's second, and so on."""
    keys = config.linear_num_key_heads
    order = torch.arange(config.linear_num_value_heads).view(keys, -1).T.flatten()

    def tiled(x):
        return x.unflatten(0, (len(order), -1))[order].flatten(0, 1)

    kind = name.split(".")[2] if name.startswith("blk") else ""
    if kind in ("attn_qkv", "ssm_conv1d"):
        start = 2 * keys * config.linear_key_head_dim
        return torch.cat([tensor[:start], tiled(tensor[start:])])
    if kind in ("attn_gate", "ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return tiled(tensor)
    return tiled(tensor.T).T if kind == "ssm_out" else tensor
