"""transformers' cache classes, over the states of a recording."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from etwgpu.backend.recording.recorder import Recorder
from etwgpu.errors import Unsupported
from etwgpu.llm.layout import RECURRENT

# The tensors that a linear layer carries from one call to the next: by layer, attribute and number.
Carried = dict[tuple[int, str, int], torch.Tensor]
_ATTENTION = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
_HYBRID = (
    cache_utils.LinearAttentionAndStaticFullAttentionLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer,
)


@dataclass
class Call:
    """`length` tokens from position `first` on.

    With `known_first`, the model sees that position as a number, and only the keys so far, as with
    transformers' dynamic cache. Otherwise it sees the whole cache, and masks what is yet to come.
    """

    recorder: Recorder
    context: int
    dtype: torch.dtype
    length: int
    first: torch.Tensor
    known_first: int | None


class _Keys(cache_utils.StaticLayer):  # type: ignore[misc]
    """It holds the whole context under a sliding window too, so that any prefix can be used again."""

    def __init__(self, call: Call, number: int) -> None:
        cache_utils.StaticLayer.__init__(self, call.context)
        self.call = call
        self.number = number
        self.is_written = False

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        if self.is_written or keys.shape[2] != self.call.length:
            raise Unsupported("it does not add one key for each token to its cache")
        self.is_written = self.is_initialized = True
        self.keys = self._stored("key_cache", keys)
        self.values = self._stored("value_cache", values)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        first = self.call.first if self.call.known_first is None else self.call.known_first
        return first + self.call.length if self.is_written else first

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        known = self.call.known_first
        return self.call.context if known is None else known + query_length, 0

    def _stored(self, name: str, new: torch.Tensor) -> torch.Tensor:
        call = self.call
        batch, heads, _, width = new.shape
        cache = call.recorder.state(f"{name}_{self.number}", (batch, heads, call.context, width), call.dtype)
        cache.index_copy_(2, torch.arange(call.length) + call.first, new.to(call.dtype))
        if call.known_first is not None:
            cache = cache.narrow(2, 0, call.known_first + call.length)
        return cache.to(new.dtype)


class _Hybrid(_Keys, cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    lazy_initialization = cache_utils.LinearAttentionLayer.lazy_initialization

    def __init__(self, call: Call, number: int, states: int) -> None:
        _Keys.__init__(self, call, number)
        cache_utils.LinearAttentionLayer.__init__(self, states)


def cache_of(config: Any, call: Call, carried: Carried) -> Any:
    """Without `carried`, the linear layers start empty, and `carried_by` then tells what they need."""
    cache = cache_utils.StaticCache(config, call.context)
    for number, layer in enumerate(cache.layers):
        if type(layer) in _ATTENTION:
            cache.layers[number] = _Keys(call, number)
        elif type(layer) in _HYBRID:
            cache.layers[number] = _Hybrid(call, number, layer.number_of_states)
        elif type(layer) not in (cache_utils.LinearAttentionLayer, cache_utils.DummyLayer):
            raise Unsupported(f"its cache has a {type(layer).__name__}")
    for (number, attribute, index), like in carried.items():
        layer = cache.layers[number]
        state = call.recorder.state(f"{RECURRENT}{number}.{attribute}.{index}", like.shape, like.dtype)
        # Position 0 starts a new sequence.
        getattr(layer, attribute)[index] = state.copy_(torch.where(call.first == 0, 0, state))
        getattr(layer, f"is_{attribute}_initialized")[index] = True
        layer.has_previous_state[index] = True
        layer.cumulative_length_linear = call.first.clone()
        if attribute == "conv_states":
            layer.conv_kernel_size[index] = like.shape[-1]
    return cache


def has_linear_layers(config: Any) -> bool:
    return any(map(_is_linear, cache_utils.StaticCache(config, 1).layers))


def carried_by(cache: Any) -> Carried:
    return {
        (number, attribute, index): tensor
        for number, layer in enumerate(cache.layers)
        if _is_linear(layer)
        for attribute in ("conv_states", "recurrent_states")
        for index, tensor in getattr(layer, attribute).items()
        if tensor is not None
    }


def _is_linear(layer: Any) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionLayer)
