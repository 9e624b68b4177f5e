"""Exports a Hugging Face causal language model, with a static cache."""

import copy
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from etwgpu import exporter
from etwgpu.errors import ExportError
from etwgpu.llm.decoder import MAX_CHUNK


class _LastLogits(torch.nn.Module):
    def __init__(self, cached: torch.nn.Module) -> None:
        super().__init__()
        self.cached = cached

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        return self.cached(input_ids=input_ids, cache_position=cache_position)[:, -1]


def refuse_unsupported(config: Any) -> None:
    """Raises for an architecture that would export, and then give wrong tokens."""
    if config.is_encoder_decoder:
        raise ExportError(
            f"{config.model_type} is an encoder-decoder, and only decoder-only models can generate text."
        )
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is not None and not model_class._can_compile_fullgraph:
        raise ExportError(
            f"{config.model_type} cannot generate text: transformers does not run it with a static cache."
        )


def traced(
    model: Any, context: int, quantize: str | None = None, half_cache: bool = False
) -> ExportedProgram:
    """`forward(input_ids, cache_position)`, which gives the last position's logits."""
    refuse_unsupported(model.config)
    settings = model.generation_config
    model.generation_config = copy.deepcopy(settings)
    try:
        model.generation_config.use_cache = True
        model.generation_config.cache_implementation = "static"
        cached = TorchExportableModuleWithStaticCache(model.eval(), batch_size=1, max_cache_len=context)
    finally:
        model.generation_config = settings
    for number, layer in enumerate(cached.static_cache.layers) if half_cache else ():
        layer.keys, layer.values = layer.keys.half(), layer.values.half()
        layer.update = _widening(layer.update)
        setattr(cached, f"key_cache_{number}", layer.keys)
        setattr(cached, f"value_cache_{number}", layer.values)
    # torch cannot trace a length that may equal the cache's.
    most = min(MAX_CHUNK, context - 1)
    length = Dim("length", min=1, max=most)
    usual = min(64, most)
    example = torch.zeros(1, usual, dtype=torch.int64), torch.arange(usual)
    return exporter.trace(_LastLogits(cached), example, None, [{1: length}, {0: length}], quantize=quantize)


def _widening(update: Any) -> Any:
    def widening(keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return tuple(x.to(keys.dtype) for x in update(keys.half(), values.half(), *args, **kwargs))

    return widening


def export(model: Any, context: int, quantize: str | None = None, precision: str = "f32") -> Any:
    program = traced(model, context, quantize, precision == "f16")
    return exporter.export(program, precision=precision, constant_methods={"get_max_context_len": context})
