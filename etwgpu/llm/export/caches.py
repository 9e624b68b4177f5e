"""transformers' cache classes, over the states of a recording."""

from dataclasses import dataclass, field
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
    """What the cache layers need of a call.

    Attributes:
        past: How many keys come before those of this call, padding included.
        slots: `[sequences, keys]`, with the place of each key in the cache. The new ones come last. Without
            it there is one sequence, whose keys lie in their order.
        rows: `[sequences, 2]`, with the row of the recurrent states that each reads, and the one it writes.
    """

    recorder: Recorder
    context: int
    dtype: torch.dtype
    positions: torch.Tensor
    past: torch.Tensor | int
    slots: torch.Tensor | None
    rows: torch.Tensor
    _recalled: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    @property
    def keys(self) -> int:
        return int(self.past) + self.length if self.slots is None else self.slots.shape[1]

    def stored(self, name: str, new: torch.Tensor) -> torch.Tensor:
        """Adds keys or values to a cache, and gives all that the sequences have there."""
        _, heads, _, width = new.shape
        cache = self.recorder.state(name, (heads, self.context, width), self.dtype)
        places = self.positions if self.slots is None else self.slots[:, -self.length :]
        cache.index_copy_(1, places.flatten(), new.transpose(0, 1).flatten(1, 2).to(self.dtype))
        seen = cache[None, :, : self.keys] if self.slots is None else cache[:, self.slots].transpose(0, 1)
        return seen.to(new.dtype)

    def recalled(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """The sequences' rows of a recurrent state, for the model to change. Position 0 has zeros."""
        state = self.recorder.state(RECURRENT + name, like.shape, like.dtype)
        is_new = (self.positions[:, 0] == 0).view(-1, *[1] * (like.dim() - 1))
        own = torch.where(is_new, 0, state[self.rows[:, 0]])
        self._recalled.append((state, own))
        return own

    def remember(self) -> None:
        for state, own in self._recalled:
            state.index_copy_(0, self.rows[:, 1], own)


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
        self.keys = self.call.stored(f"key_cache_{self.number}", keys)
        self.values = self.call.stored(f"value_cache_{self.number}", values)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.call.past + self.call.length if self.is_written else self.call.past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.call.keys, 0


class _Hybrid(_Keys, cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    lazy_initialization = cache_utils.LinearAttentionLayer.lazy_initialization

    def __init__(self, call: Call, number: int, states: int) -> None:
        _Keys.__init__(self, call, number)
        cache_utils.LinearAttentionLayer.__init__(self, states)


def dtype_of(precision: str) -> torch.dtype:
    """Of keys and values."""
    return torch.float16 if precision == "f16" else torch.float32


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
        getattr(layer, attribute)[index] = call.recalled(f"{number}.{attribute}.{index}", like)
        getattr(layer, f"is_{attribute}_initialized")[index] = True
        layer.has_previous_state[index] = True
        layer.cumulative_length_linear = torch.zeros((), dtype=torch.int64) + call.past
        if attribute == "conv_states":
            layer.conv_kernel_size[index] = like.shape[-1]
    return cache


def has_linear_layers(config: Any) -> bool:
    return any(map(_is_linear, cache_utils.StaticCache(config, 1).layers))


def has_keys(cache: Any) -> bool:
    return any(isinstance(layer, _Keys) for layer in cache.layers)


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
