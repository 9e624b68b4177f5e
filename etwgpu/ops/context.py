"""What the lowerings of one graph share: the numbering of its items and of its random tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from etwgpu.ir.tensor import Tensor


@dataclass
class Lowering:
    # Typical values of symbols, in place of those that the graph has.
    hints: Mapping[str, int] = field(default_factory=dict)
    # The tensors whose one number is used as a size, by the name of its symbol.
    items: dict[str, Tensor] = field(default_factory=dict)
    draws: int = 0


_current: ContextVar[Lowering] = ContextVar("lowering")


@contextmanager
def lowering(hints: Mapping[str, int]) -> Iterator[Lowering]:
    token = _current.set(Lowering(hints))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current() -> Lowering:
    """That of the graph being lowered. An op that is tried alone gets a new one."""
    return _current.get(None) or Lowering()
