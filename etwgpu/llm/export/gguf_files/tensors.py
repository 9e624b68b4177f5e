"""The tensors of a GGUF file under the model's names, and in its arrangement."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch
from transformers.integrations.gguf import get_gguf_conversion_mapping
from transformers.pytorch_utils import Conv1D

from etwgpu.llm.export import naming
from etwgpu.llm.export.gguf_files.config import CONVENTIONS, Convention
from etwgpu.llm.export.stored import Stored, converted

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def arranged(architecture: str, tensors: Mapping[str, Stored], model: Any) -> dict[str, Stored]:
    """What the model has no place for keeps its name."""
    if architecture not in CONVENTIONS:
        conversions = get_gguf_conversion_mapping(architecture, model.config)
        for conversion in filter(_permutes_columns, conversions):
            conversion.operations = []
        found = naming.renamed(tensors, model, conversions)
        # A last block may be there to predict further tokens, which transformers does not do.
        return {n: x for n, x in found.items() if not n.startswith(f"blk.{model.config.num_hidden_layers}.")}
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], model.config.num_hidden_layers)
    left = dict(tensors)
    found = {}
    for name in naming.weight_names(model):
        owner = model.get_submodule(name.rpartition(".")[0])
        key = _key(name, names)
        halves = [key.replace("gate_up", half) for half in ("gate", "up")]
        if key in left:
            stored = _restored(left.pop(key), key, CONVENTIONS[architecture], model.config)
        elif all(half in left for half in halves):
            stored = _changed(functools.partial(_joined, owner.is_concatenated), *map(left.pop, halves))
        else:
            continue
        is_transposed = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
        found[name] = replace(stored, transposed=is_transposed and not name.endswith("bias"))
    return found | left


def permute_inputs(architecture: str, model: Any) -> None:
    """Columns cannot change places within blocks, so the inputs that meet them do."""
    conversions = (
        [] if architecture in CONVENTIONS else get_gguf_conversion_mapping(architecture, model.config)
    )
    for conversion in filter(_permutes_columns, conversions):
        order = conversion.operations[0].input_permutation
        for path, module in model.named_modules():
            if f"{path}.weight".endswith(conversion.target_patterns[0]):
                module.register_forward_pre_hook(lambda _, args, order=order: args[0].index_select(-1, order))


def _permutes_columns(conversion: Any) -> bool:
    return any(hasattr(step, "input_permutation") for step in getattr(conversion, "operations", ()))


def _key(name: str, names: gguf.TensorNameMap) -> str:
    """The file's name for a weight. That of a bias, a sink or an expert has the same endings as any other."""
    suffix = ".bias" if name.endswith("bias") else ".weight"
    stem = name.removesuffix(suffix).removesuffix("_bias")
    # The map has some architectures without the name of their base model.
    known: str | None = names.get_name(stem) or names.get_name(stem.partition(".")[2])
    if known is None and stem.endswith(".experts.gate_up_proj"):
        known = (
            _key(stem.replace("gate_up", "down"), names).removesuffix(".weight").replace("down", "gate_up")
        )
    if known is None:
        return name
    return known if known.endswith((".ssm_a", ".ssm_d")) else known + suffix


def _restored(stored: Stored, key: str, convention: Convention, config: Any) -> Stored:
    kind = key.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if convention.interleaved_rope and kind in ("attn_q", "attn_k"):
        pairs = config.head_dim // 2
        return _changed(lambda x: x.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2), stored)
    if convention.shifted_norms and kind.endswith("norm"):
        return _changed(lambda x: x.float() - 1, stored)
    if kind == "ssm_a":
        return _changed(lambda x: x.float().neg().log(), stored)
    if kind in ("ssm_conv1d", "ffn_gate_inp_shexp") and key.endswith(".weight"):
        rank = 3 if kind == "ssm_conv1d" else 2
        return stored if len(stored.shape) == rank else _changed(lambda x: x.unsqueeze(-2), stored)
    return stored


def _joined(is_concatenated: bool, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.stack([gate, up], 1 if is_concatenated else 2).flatten(1, 2)


def _changed(change: Callable[..., torch.Tensor], *parts: Stored) -> Stored:
    sources = {str(number): part for number, part in enumerate(parts)}
    return converted(sources, lambda tensors: {"result": change(*tensors.values())})["result"]
