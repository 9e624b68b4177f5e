"""GGUF's block formats. Each function takes blocks as rows of bytes, and sorts their bits into `Blocks`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from etwgpu.llm.export.blocks import Array, Blocks, Scheme

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
# Twice the values of a 4-bit float.
_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


class BlockFormat(NamedTuple):
    weights: int
    nbytes: int
    scheme: Scheme
    parse: Callable[[Array], Blocks]

    def read(self, rows: Array) -> Blocks:
        codes, scales, subscales = self.parse(rows.reshape(-1, self.nbytes))
        if subscales is not None:
            subscales = subscales.reshape(len(rows), -1, subscales.shape[-1])
        return Blocks(
            codes.reshape(len(rows), -1), scales.reshape(len(rows), -1, scales.shape[-1]), subscales
        )


def _fields(data: Array, width: int, run: int) -> Array:
    """Of each `run` of bytes, the lowest `width` bits of all, then the next bits of all, and so on."""
    # Whole words shift faster than bytes.
    unit = np.uint32 if run % 4 == 0 else np.uint8
    runs: Array = np.ascontiguousarray(data).reshape(-1, run).view(unit)
    mask = np.iinfo(unit).max // 255 * (2**width - 1)
    fields = np.stack([runs >> shift & mask for shift in range(0, 8, width)], axis=1)
    return fields.view(np.uint8).reshape(len(data), -1)


def _halves(data: Array) -> Array:
    return np.ascontiguousarray(data).view(np.float16)


def _scale_and_minimum(data: Array) -> Array:
    """The K formats subtract their minimum, where the op adds an offset."""
    both: Array = _halves(data) * np.array([1, -1], np.float16)
    return both


def _signed(subscales: Array, zero: int) -> Array:
    return (subscales.view(np.int8) - zero)[..., None]


def _q4_0(block: Array) -> Blocks:
    return Blocks(_fields(block[:, 2:], 4, 16), _halves(block[:, :2]))


def _q4_1(block: Array) -> Blocks:
    return Blocks(_fields(block[:, 4:], 4, 16), _halves(block[:, :4]))


def _five_bits(block: Array) -> Blocks:
    high = np.unpackbits(block[:, -20:-16], axis=1, bitorder="little")
    return Blocks(_fields(block[:, -16:], 4, 16) | high * 16, _halves(block[:, :-20]))


def _q8_0(block: Array) -> Blocks:
    return Blocks(block[:, 2:].view(np.int8), _halves(block[:, :2]))


def _q2_k(block: Array) -> Blocks:
    return Blocks(_fields(block[:, 16:80], 2, 32), _scale_and_minimum(block[:, 80:]), block[:, :16, None])


def _q3_k(block: Array) -> Blocks:
    codes = _fields(block[:, 32:96], 2, 32) | _fields(block[:, :32], 1, 32) * 4
    subscales = _fields(block[:, 96:104], 4, 8) | _fields(block[:, 104:108], 2, 4) * 16
    return Blocks(codes, _halves(block[:, 108:]), _signed(subscales, 32))


def _six_bit_pairs(data: Array) -> Array:
    """Eight scales and minima. The first four of each have a byte, whose top bits belong to the last four."""
    first = np.stack([data[:, :4], data[:, 4:8]], axis=-1)
    last = np.stack([data[:, 8:] & 15, data[:, 8:] >> 4], axis=-1) | first >> 6 << 4
    return np.concatenate([first & 63, last], axis=1)


def _q4_k(block: Array) -> Blocks:
    codes = _fields(block[:, 16:], 4, 32)
    return Blocks(codes, _scale_and_minimum(block[:, :4]), _six_bit_pairs(block[:, 4:16]))


def _q5_k(block: Array) -> Blocks:
    codes = _fields(block[:, 48:], 4, 32) | _fields(block[:, 16:48], 1, 32) * 16
    return Blocks(codes, _scale_and_minimum(block[:, :4]), _six_bit_pairs(block[:, 4:16]))


def _q6_k(block: Array) -> Blocks:
    codes = _fields(block[:, :128], 4, 64) | _fields(block[:, 128:192], 2, 32) * 16
    return Blocks(codes, _halves(block[:, 208:]), _signed(block[:, 192:208], 0))


def _iq4_xs(block: Array) -> Blocks:
    subscales = _fields(block[:, 4:8], 4, 1) | _fields(block[:, 2:4], 2, 1) * 16
    return Blocks(_fields(block[:, 8:], 4, 16), _halves(block[:, :2]), _signed(subscales, 32))


def _mxfp4(block: Array) -> Blocks:
    return Blocks(_fields(block[:, 1:], 4, 16), block[:, :1])


def _mxfp4_in_pairs(block: Array) -> Blocks:
    return Blocks(_fields(block[:, 1:], 4, 1), block[:, :1])


FORMATS = {
    "Q4_0": BlockFormat(32, 18, Scheme(4, 8), _q4_0),
    "Q4_1": BlockFormat(32, 20, Scheme(4), _q4_1),
    "Q5_0": BlockFormat(32, 22, Scheme(5, 16), _five_bits),
    "Q5_1": BlockFormat(32, 24, Scheme(5), _five_bits),
    "Q8_0": BlockFormat(32, 34, Scheme(8), _q8_0),
    "Q2_K": BlockFormat(256, 84, Scheme(2), _q2_k),
    "Q3_K": BlockFormat(256, 110, Scheme(3, 4), _q3_k),
    "Q4_K": BlockFormat(256, 144, Scheme(4), _q4_k),
    "Q5_K": BlockFormat(256, 176, Scheme(5), _q5_k),
    "Q6_K": BlockFormat(256, 210, Scheme(6, 32), _q6_k),
    "IQ4_NL": BlockFormat(32, 18, Scheme(4, levels=_NONLINEAR), _q4_0),
    "IQ4_XS": BlockFormat(256, 136, Scheme(4, levels=_NONLINEAR), _iq4_xs),
    "MXFP4": BlockFormat(32, 17, Scheme(4, levels=_E2M1), _mxfp4),
}
# As safetensors files have it, with neighbouring codes in one byte.
MXFP4_IN_PAIRS = BlockFormat(32, 17, Scheme(4, levels=_E2M1), _mxfp4_in_pairs)
