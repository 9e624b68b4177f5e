"""Gives a checkpoint's tensors the names and shapes of the model's, by transformers' own conversions."""

import copy
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import core_model_loading as loading

from etwgpu.llm.export.stored import Stored, are_equal, converted


def renamed(tensors: Mapping[str, Stored], model: Any, conversions: Sequence[Any]) -> dict[str, Stored]:
    """What the model has no place for keeps its name."""
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    wanted = dict.fromkeys(weight_names(model), True)
    prefix = model.base_model_prefix
    result = {}
    # By the first target of a converter: the pattern that each of its sources matches.
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(tensors, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            result[name] = tensors[name]
        elif pattern is None:
            result[target] = tensors[name]
        else:
            groups[target][name] = pattern
    for target, patterns in groups.items():
        converter = by_pattern[next(iter(patterns.values()))]
        convert = functools.partial(_convert, converter, model, target, patterns)
        result |= converted({name: tensors[name] for name in patterns}, convert)
    return result


def weight_names(model: Any) -> dict[str, str]:
    """For each name that a checkpoint may use, the first of its weight. They differ for tied weights."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: tensor.tied_to for name, tensor in tensors if hasattr(tensor, "tied_to")}


def with_ties(found: Mapping[str, Stored], model: Any) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors, and for each of the model's names the one to read.

    Of tied weights, a checkpoint may have any one. Like transformers, this unties those that differ there.
    """
    tensors = dict(found)
    sources = {}
    for name, first in weight_names(model).items():
        if name in found:
            tensors.setdefault(first, found[name])
        sources[name] = name if name in found and not are_equal(found[name], tensors[first]) else first
    return tensors, sources


def _convert(
    converter: Any, model: Any, target: str, patterns: Mapping[str, str], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for name, tensor in tensors.items():
        converter.add_tensor(target, name, patterns[name], lambda tensor=tensor: tensor)
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
