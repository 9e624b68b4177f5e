"""Quantized rows as the planes that `etwgpu.dequantize_blocks` reads."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.ops.quantized.blocks import PLANES

Array: TypeAlias = NDArray[Any]


class Blocks(NamedTuple):
    """Some rows. `codes` has a byte for each weight, and the scales are [rows, blocks, 1 or 2]."""

    codes: Array
    scales: Array
    subscales: Array | None = None


class Scheme(NamedTuple):
    """What the codes mean: the last arguments of `etwgpu.dequantize_blocks`."""

    bits: int
    zero: int = 0
    levels: list[int] | None = None


def planes(blocks: Blocks, bits: int) -> list[Array | None]:
    """The op's four tensors."""
    codes, scales, subscales = blocks
    if bits == 8:
        return [codes, None, scales, subscales]
    low_bits, high_bits = PLANES[bits]
    quads = np.ascontiguousarray(codes).view(np.uint32)
    high = _packed(quads >> low_bits, high_bits) if high_bits else None
    return [_packed(quads, low_bits), high, scales, subscales]


def _packed(quads: Array, width: int) -> Array:
    """Each word of `quads` has four codes. Their lowest `width` bits go side by side in each byte."""
    count = 8 // width
    fields = quads & 0x01010101 * (2**width - 1)
    words: Array = fields[:, ::count].copy()
    for n in range(1, count):
        words |= fields[:, n::count] << n * width
    return words.view(np.int32)
