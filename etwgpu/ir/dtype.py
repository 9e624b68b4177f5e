"""Element types."""

import enum
from functools import cached_property
from typing import Any

import numpy as np


class DType(enum.Enum):
    """An element type. The values are ExecuTorch's `ScalarType` codes."""

    uint8 = 0
    int8 = 1
    int16 = 2
    int32 = 3
    int64 = 4
    float16 = 5
    float32 = 6
    float64 = 7
    complex64 = 9
    complex128 = 10
    bool = 11
    bfloat16 = 15
    uint16 = 27
    uint32 = 28

    # Enum's own hash is slow, and the planner takes it at every step.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The array type that holds these elements. NumPy has no bfloat16, so its bits stand in."""
        return np.dtype("uint16" if self is DType.bfloat16 else self.name)

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize


FLOATS = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})
