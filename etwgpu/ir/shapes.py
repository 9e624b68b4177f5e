"""Shape rules that lowerings share, and the conditions they place on live sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.expr import Index
from etwgpu.ir.sym import Size


@dataclass(frozen=True)
class Requirement:
    condition: Size
    message: str
    values: tuple[Size, ...]


_requirements: ContextVar[list[Requirement]] = ContextVar("requirements")


@contextmanager
def requirements() -> Iterator[list[Requirement]]:
    """Collects what `require` cannot decide yet."""
    token = _requirements.set([])
    try:
        yield _requirements.get()
    finally:
        _requirements.reset(token)


def require(condition: Size, message: str, *values: Size) -> None:
    """Refuse the op, or the call whose live sizes break `condition`. Each `{}` is one of `values`.

    Kernels trust their indices, so a lowering must require whatever keeps its reads in bounds.
    """
    if not isinstance(condition, int):
        _requirements.get().append(Requirement(condition, message, values))
    elif not condition:
        raise Unsupported(message.format(*values))


def same(a: Size, b: Size, what: str = "sizes") -> Size:
    """The simpler of two sizes that must be equal."""
    require(sym.eq(a, b), what + " must be equal, but are {} and {}", a, b)
    return b if isinstance(b, int) else a


def axis(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in eager, a 0-d tensor accepts 0 and -1."""
    span = max(rank, 1)
    if not -span <= dim < span:
        raise Unsupported(f"dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % span


def broadcast(*shapes: Sequence[Size]) -> Index:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, b in enumerate(shape, len(result) - len(shape)):
            a = result[dim]
            if a == 1 or b == 1 or a == b:
                result[dim] = b if a == 1 else a
                continue
            fits = sym.eq(a, b) + sym.eq(a, 1) + sym.eq(b, 1) > 0
            require(fits, "sizes {} and {} do not broadcast", a, b)
            result[dim] = b if isinstance(b, int) else sym.where(sym.eq(a, 1), b, a)
    return tuple(result)


def broadcast_index(index: Index, shape: Index, to: Index) -> Index:
    """Where a tensor of `shape` is read for element `index` of its broadcast `to` another."""
    skip = len(to) - len(shape)
    pairs = zip(index[skip:], shape, to[skip:], strict=True)
    return tuple(i if size == full else sym.where(sym.eq(size, 1), 0, i) for i, size, full in pairs)


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The position of `index` in a contiguous tensor."""
    parts: list[Size] = []
    stride: Size = 1
    for i, size in zip(reversed(index), reversed(shape), strict=True):
        parts.append(i * stride)
        stride *= size
    return sym.recombine(sym.total(parts))


def unflatten(flat: Size, shape: Sequence[Size]) -> Index:
    """The index at position `flat`, which must be in range, of a contiguous tensor."""
    index: list[Size] = [0] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        flat, index[dim] = sym.floordiv(flat, shape[dim]), sym.mod(flat, shape[dim])
    if dims:
        index[dims[0]] = flat
    return tuple(index)


@lru_cache(maxsize=1024)
def reindex(index: Index, shape: Index, to: Index) -> Index:
    """The same element after a reshape. Runs of dimensions that keep their size are done apart."""
    result: list[Size] = []
    start = end = 0
    for stop in range(1, len(shape)):
        size = sym.product(shape[start:stop])
        match = next((n for n in range(end, len(to) + 1) if sym.product(to[end:n]) == size), None)
        if match is not None:
            result += unflatten(flatten(index[start:stop], shape[start:stop]), to[end:match])
            start = stop
            end = match
    return (*result, *unflatten(flatten(index[start:], shape[start:]), to[end:]))
