"""Encoder-decoders. The encoder's method leaves the keys and values of cross-attention in states."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from etwgpu.backend.recording.recorder import Memory, Recorder
from etwgpu.backend.recording.sizes import generalized
from etwgpu.errors import ExportError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm import layout
from etwgpu.llm.export import caches
from etwgpu.llm.export.forward import Caller
from etwgpu.llm.export.watching import tracing, watched
from etwgpu.serialization.pte_writer import Delegated

_MASK = f"{layout.SOURCE}mask"
_SPEECH_TOKENS = (
    "begin_suppress_tokens",
    "lang_to_id",
    "max_initial_timestamp_index",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "suppress_tokens",
    "task_to_id",
)


class _Held(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Keeps what it gets."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        self.keys, self.values = keys, values
        self.is_initialized = True
        return keys, values


def _holding_cache() -> Any:
    return cache_utils.Cache(layer_class_to_replicate=_Held)


def start_tokens(settings: Mapping[str, Any]) -> list[int]:
    start = settings.get("decoder_start_token_id")
    if start is None and (start := settings.get("bos_token_id")) is None:
        raise ExportError("The generation config has no decoder_start_token_id.")
    return layout.token_list(start) + layout.token_list(settings.get("forced_bos_token_id"))


def speech_settings(extractor: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What `etwgpu.llm.speech` needs, so that it runs without transformers."""
    if not hasattr(extractor, "nb_max_frames") or "no_timestamps_token_id" not in settings:
        raise ExportError(
            f"{settings['model_type']} cannot transcribe here: it needs Whisper's spectrogram, "
            "and a generation config with no_timestamps_token_id."
        )
    return {name: settings.get(name) for name in _SPEECH_TOKENS} | {
        "rate": extractor.sampling_rate,
        "window": extractor.n_fft,
        "hop": extractor.hop_length,
        "frames": extractor.nb_max_frames,
        "mel_filters": extractor.mel_filters.T.tolist(),
    }


def record(
    model: Any, spectrogram: tuple[int, ...] | None, context: int, precision: str, data: dict[str, bytes]
) -> Delegated:
    """`encode(source, row)`. The source is a spectrogram of that shape, or else tokens. It adds to `data`."""
    memory = Memory(data=data)
    dtype = caches.dtype_of(precision)
    with tracing(model, "encode its input"):
        if spectrogram:
            graph = _record_once(model, memory, spectrogram, None, dtype)
        else:
            lengths = (2, context - 1, context // 2 | 1)
            graphs = [_record_once(model, memory, (1, length), context, dtype) for length in lengths]
            writer = NodeWriter(graphs[0])
            source, row = graphs[0].inputs
            length = writer.add("aten.sym_size.int", Ref(source.id), 1)
            graph = generalized(graphs, [[n] for n in lengths], [length], writer)
            kind = TensorType(DType.int64, (1, sym.symbol("length", 1, context, layout.USUAL_CHUNK)))
            graph.inputs = [replace(source, type=kind), row]
    return Delegated(replace(graph, precision=precision), TensorType(DType.int64, (1,)))


def _record_once(
    model: Any, memory: Memory, shape: tuple[int, ...], most: int | None, dtype: torch.dtype
) -> Graph:
    """The decoder runs too, since it makes the keys. Its other work is not needed, and so is dropped."""
    recorder = Recorder(memory)
    with watched(model, recorder):
        source = recorder.input("source", shape, torch.int64 if most else torch.float32)
        row = recorder.input("row", (1,), torch.int64)
        cache = cache_utils.EncoderDecoderCache(_holding_cache(), _holding_cache())
        first = torch.zeros(1, 1, dtype=torch.int64)
        Caller(model).logits({model.main_input_name: source, "decoder_input_ids": first, "cache": cache})
        kept = {_MASK: torch.ones(1, 1, shape[1], 1, dtype=torch.int32)} if most else {}
        for number, layer in enumerate(cache.cross_attention_cache.layers):
            kept[f"{layout.SOURCE}keys_{number}"] = layer.keys.to(dtype)
            kept[f"{layout.SOURCE}values_{number}"] = layer.values.to(dtype)
        for name, tensor in kept.items():
            whole = F.pad(tensor, (0, 0, 0, most - shape[1])) if most else tensor
            recorder.state(name, whole.shape, whole.dtype).index_copy_(0, row, whole)
        return recorder.finish(row.clone())


class DecoderCaller(Caller):
    """Each sequence attends to its row of the states that `encoder` writes."""

    def __init__(self, model: Any, encoder: Graph) -> None:
        super().__init__(model)
        self._states = encoder.states

    def arguments(
        self, call: caches.Call, tokens: torch.Tensor, mask: torch.Tensor | None, cache: Any
    ) -> dict[str, Any]:
        rows = {}
        for spec in self._states:
            shape = list(map(int, spec.type.shape))
            state = call.recorder.state(spec.name, shape, getattr(torch, spec.type.dtype.name))
            rows[spec.name] = state[call.rows[:, 0]]
        source_mask = rows.pop(_MASK, None)
        held = [row.float() for row in rows.values()]
        cross = _holding_cache()
        for number, (keys, values) in enumerate(zip(held[::2], held[1::2])):
            cross.update(keys, values, number)
        # Only its shape is read.
        encoded = torch.zeros(len(tokens), held[0].shape[2], self.model.config.hidden_size)
        return {
            "decoder_input_ids": tokens,
            "decoder_position_ids": call.positions,
            "decoder_attention_mask": mask,
            "attention_mask": None if source_mask is None else source_mask.flatten(1),
            "encoder_outputs": BaseModelOutput(last_hidden_state=encoded),
            "cache": cache_utils.EncoderDecoderCache(cache, cross),
        }
