"""Vision-language models: the tower that gives a picture's features, and a step that takes them.

A picture is what the tower takes at a time. That is a tile of one size, or a whole image as a grid of
patches. What the runtime assumes of a model is checked here, on an example from its processor.
"""

import os
from dataclasses import asdict, replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling

from etwgpu.backend.recording.recorder import Memory, Recorder
from etwgpu.backend.recording.sizes import generalized
from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm import vision
from etwgpu.llm.export import caches, forward, paged
from etwgpu.llm.export.watching import tracing, watched
from etwgpu.serialization.pte_writer import Delegated

# transformers hands the windows of a grid to any attention whose name has this word.
_BY_WINDOWS = "flash_etwgpu"
_USUAL_GRID_TOKENS = 256


class Recorded(NamedTuple):
    tower: Delegated
    step: Graph
    data: dict[str, bytes]
    settings: dict[str, Any]


class _Tower(NamedTuple):
    """`output` is what the model's code gave, and `features` the type of its tensor."""

    graph: Graph
    features: TensorType
    output: Any


def record(model: Any, processor: Any, is_plain: bool, context: int, precision: str) -> Recorded:
    """A model `is_plain` if it has one paged method for its text."""
    memory = Memory()
    with tracing(model, "take images"):
        _require(
            is_plain and not caches.has_linear_layers(model.config), "its text model has a special cache"
        )
        example = _example(processor)
        settings = vision.Settings(model.config.image_token_id, 0, "token_type_ids" in example)
        if "image_grid_thw" in example:
            config = model.config.vision_config
            window = getattr(config, "window_size", 0) // config.spatial_merge_size // config.patch_size
            settings = replace(settings, merge=config.spatial_merge_size, window=window)
            tower = _grid_tower(model, memory, settings, example["pixel_values"].shape[1], context)
        else:
            tower = _tile_tower(model, memory, example["pixel_values"].shape)
            settings = replace(settings, tile_tokens=int(tower.features.shape[0]))
        _check(model, settings, example, tower.output, context)
        caller = _PictureCaller(model, settings, tower)
        # This check counts the picture's tokens, which a recording does not have.
        with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
            step = forward.record_pieces(caller, context, precision)
    return Recorded(
        Delegated(replace(tower.graph, precision=precision), tower.features),
        paged.step_with_pictures(step.graph, context),
        memory.data | step.data,
        asdict(settings),
    )


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


def _example(processor: Any) -> dict[str, Any]:
    from PIL import Image

    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return vision.processed(processor, text, [Image.new("RGB", (310, 170), "orange")])


def _check(model: Any, settings: vision.Settings, example: dict[str, Any], output: Any, context: int) -> None:
    unknown = {*example, *output} - {*vision.PROCESSED, "last_hidden_state", "pooler_output"}
    _require(not unknown, f"it needs {', '.join(sorted(unknown))}")
    ids = example["input_ids"]
    prompt = vision.prompt_of(settings, example)
    if settings.marks_keys:
        _require(
            np.array_equal(example["token_type_ids"], ids == settings.token), "it marks more than images"
        )
        _require(settings.tile_tokens <= forward.longest_chunk(context), "an image is longer than a chunk")
    if prompt.rotary is not None:
        tensors = {name: torch.as_tensor(value) for name, value in example.items() if name != "pixel_values"}
        own, _ = model.base_model.get_rope_index(**tensors)
        _require(np.array_equal(own[:, 0], prompt.rotary), "it numbers an image's positions in another way")


def _features(output: Any) -> torch.Tensor:
    pooled = output.pooler_output
    features: torch.Tensor = pooled[0] if isinstance(pooled, list | tuple) else pooled
    return features.reshape(-1, features.shape[-1])


def _tile_tower(model: Any, memory: Memory, shape: tuple[int, ...]) -> _Tower:
    """A tower may look for the tiles that are padding. None of ours is, and nor is the example."""
    tile = shape[-3:]
    example = torch.full(tile, 0.5)
    recorder = Recorder(memory, follows_examples=True)
    with watched(model, recorder):
        pixels = recorder.input("pixels", tile, torch.float32, example)
        output = model.base_model.get_image_features(
            pixels.view(*[1] * (len(shape) - 3), *tile), return_dict=True
        )
        features = _features(output)
        return _Tower(recorder.finish(features), TensorType(DType.float32, tuple(features.shape)), output)


def _attention_by_windows(
    module: Any, q: Any, k: Any, v: Any, *, scaling: float, cu_seq_lens_q: Any, **_: Any
) -> tuple[torch.Tensor, None]:
    """In place of the windows' bounds, whose count varies, it gets the window of each patch."""
    same = cu_seq_lens_q[:, None] == cu_seq_lens_q
    return F.scaled_dot_product_attention(q, k, v, same, scale=scaling).transpose(1, 2), None


def _grid_tower(model: Any, memory: Memory, settings: vision.Settings, width: int, context: int) -> _Tower:
    transformers.AttentionInterface.register(_BY_WINDOWS, _attention_by_windows)
    model.config.vision_config._attn_implementation_internal = _BY_WINDOWS
    merge = settings.merge

    def types(tokens: Any) -> dict[str, tuple[tuple[Any, ...], DType]]:
        patches = tokens * merge**2
        return {
            "pixels": ((patches, width), DType.float32),
            "places": ((patches, 2), DType.int64),
            "order": ((tokens,), DType.int64),
            "windows": ((patches,), DType.int64),
        }

    def record_once(tokens: int) -> _Tower:
        grid = torch.tensor([[1, merge, merge * tokens]])
        recorder = Recorder(memory, follows_examples=True)
        with watched(model, recorder):
            pixels, places, order, windows = (
                recorder.input(name, shape, getattr(torch, dtype.name))
                for name, (shape, dtype) in types(tokens).items()
            )
            known = {"position_ids": places, "window_index": order, "cu_window_seqlens": windows}
            known |= {"cu_seqlens": torch.zeros_like(windows)}
            sizes = {"max_seqlen": 1, "max_window_seqlen": 1}
            named = {f"image_{name}": value for name, value in (known | sizes).items()}
            output = model.base_model.get_image_features(pixels, grid, return_dict=True, **named)
            features = _features(output)
            return _Tower(recorder.finish(features), TensorType(DType.float32, tuple(features.shape)), output)

    counts = (2, context, context // 2 | 1)
    first, *others = map(record_once, counts)
    writer = NodeWriter(first.graph)
    count = writer.add("aten.sym_size.int", Ref(first.graph.inputs[2].id), 0)
    graph = generalized([x.graph for x in (first, *others)], [[n] for n in counts], [count], writer)
    tokens = sym.symbol("tokens", 1, context, min(_USUAL_GRID_TOKENS, context))
    graph.inputs = [
        replace(spec, type=TensorType(dtype, shape))
        for spec, (shape, dtype) in zip(graph.inputs, types(tokens).values())
    ]
    return _Tower(graph, TensorType(DType.float32, (tokens, first.features.shape[1])), first.output)


class _PictureCaller(forward.Caller):
    """The model's own code puts the features in the place of the picture's tokens, from the first on."""

    def __init__(self, model: Any, settings: vision.Settings, tower: _Tower) -> None:
        super().__init__(model)
        self._settings = settings
        self._tower = tower
        self.parameters.add("mm_encoder_outputs")

    def arguments(
        self, call: caches.Call, tokens: torch.Tensor, mask: torch.Tensor | None, cache: Any
    ) -> dict[str, Any]:
        count, length = tokens.shape
        output = self._tower.output
        width = int(self._tower.features.shape[1])
        features = call.recorder.input("features", (count * length, width), torch.float32)
        rotary = call.recorder.input("rotary", (3, count, length), torch.int64)
        marks = call.recorder.input("marks", (count, call.keys), torch.int64)
        pooled = [features] if isinstance(output.pooler_output, list | tuple) else features[None]
        arguments = super().arguments(call, tokens, mask, cache)
        arguments["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=pooled)}
        if self._settings.merge:
            arguments["position_ids"] = rotary
        if self._settings.marks_keys:
            arguments["token_type_ids"] = marks
        return arguments
