"""Eager's type promotion, and the types that arithmetic runs in."""

from collections.abc import Iterable
from functools import cache, reduce

from etwgpu.ir.dtype import FLOATS, DType

BOOL = DType.bool
I32 = DType.int32
I64 = DType.int64
U32 = DType.uint32
F32 = DType.float32
HALVES = frozenset({DType.float16, DType.bfloat16})


@cache
def kind(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats, 3 for complex numbers."""
    if dtype in (DType.complex64, DType.complex128):
        return 3
    return 2 if dtype in FLOATS else int(dtype is not BOOL)


@cache
def widened(dtype: DType) -> DType:
    """The type that holds `dtype` in a register. Narrow types exist only in memory and in casts."""
    if dtype in HALVES:
        return F32
    return I32 if kind(dtype) == 1 and dtype.itemsize < 4 else dtype


def floating(dtype: DType) -> DType:
    """The result type of an op that turns integers into floats."""
    return dtype if kind(dtype) >= 2 else F32


def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value."""
    if kind(dtype) != 1:
        return (False, True) if dtype is BOOL else (float("-inf"), float("inf"))
    span = 1 << 8 * dtype.itemsize
    return (0, span - 1) if dtype.name.startswith("u") else (-span // 2, span // 2 - 1)


@cache
def promote(a: DType, b: DType) -> DType:
    if a is b or kind(a) != kind(b):
        return max(a, b, key=kind)
    if a.itemsize != b.itemsize:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return F32 if a in HALVES else {1: DType.int16, 2: I32, 4: I64}[a.itemsize]


def result_type(tensors: Iterable[DType], zero_dim: Iterable[DType], numbers: Iterable[DType]) -> DType:
    """A weaker class of operand changes the result only if it is of a higher kind."""
    classes = [list(dtypes) for dtypes in (tensors, zero_dim, numbers)]
    return max((reduce(promote, dtypes) for dtypes in classes if dtypes), key=kind)
