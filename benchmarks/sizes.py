"""The sizes of the single operators, for processes that have no torch too."""

from typing import NamedTuple


class Heads(NamedTuple):
    batch: int
    heads: int
    positions: int
    head_size: int


class Chain(NamedTuple):
    rows: int
    columns: int
    matrices: int
    length: int


def linear_width(small: bool) -> int:
    return 256 if small else 4096


def attention(name: str, small: bool) -> Heads:
    if name == "attention-bert":
        return Heads(2, 2, 64, 64) if small else Heads(8, 12, 512, 64)
    return Heads(1, 2, 150, 64) if small else Heads(1, 6, 1500, 64)


def chain(small: bool) -> Chain:
    """Its matrices together are more than a cache holds."""
    return Chain(256, 64, 2, 4) if small else Chain(16384, 2048, 8, 64)


def flops(name: str, small: bool) -> int:
    """Of the matrix products alone. A multiply-add counts as two."""
    if name == "linear":
        return 2 * linear_width(small) ** 3
    size = attention(name, small)
    return 4 * size.batch * size.heads * size.positions**2 * size.head_size
