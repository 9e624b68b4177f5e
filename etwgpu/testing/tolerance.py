"""How far a result may be from its reference."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# rtol and atol by dtype. Integers and bools must be equal.
DEFAULTS = {"float16": (2e-3, 1e-3), "bfloat16": (1.6e-2, 1e-2)}
FLOAT32 = (1e-4, 1e-5)
# NumPy has no bfloat16, so such a result arrives as float32.
_WIDENED = ("float32", "bfloat16")
# Two correct sums in different orders each stray from the exact one, and rarely by the same amount.
NOISE_FACTOR = 4


class Value(NamedTuple):
    """A leaf of a result. bfloat16 is held as float32, and `dtype` is empty for what is no tensor.

    `noise` is the largest difference between this value and the same one computed in float64.
    """

    data: Any
    dtype: str = ""
    noise: float = 0.0


@dataclass(frozen=True)
class Tolerance:
    """With `max_error`, the relative L2 error decides. Otherwise each element must be close."""

    rtol: float | None = None
    atol: float | None = None
    max_error: float | None = None

    @property
    def is_default(self) -> bool:
        return self == Tolerance()

    def error_limit(self, dtype: str) -> float:
        """The relative L2 error from which a tensor counts as diverged."""
        given = self.rtol if self.max_error is None else self.max_error
        return DEFAULTS.get(dtype, FLOAT32)[0] if given is None else given

    def fault(self, actual: Value, expected: Value) -> str:
        """What is wrong with `actual`, or nothing."""
        if not expected.dtype and not isinstance(expected.data, float):
            same = not actual.dtype and actual.data == expected.data
            return "" if same else f"it is {actual.data!r}, but should be {expected.data!r}"
        ours, theirs = np.asarray(actual.data), np.asarray(expected.data)
        if expected.dtype not in ("", actual.dtype) and (actual.dtype, expected.dtype) != _WIDENED:
            return (
                f"the dtype is {actual.dtype or type(actual.data).__name__}, but should be {expected.dtype}"
            )
        if ours.shape != theirs.shape:
            return f"the shape is {list(ours.shape)}, but should be {list(theirs.shape)}"
        if ours.dtype.kind not in "biufc":
            return f"it is {actual.data!r}, but should be {expected.data!r}"
        if theirs.dtype.kind not in "fc":
            return _describe(ours != theirs, ours, theirs, "")
        if self.max_error is not None:
            error = relative_error(ours, theirs)
            return "" if error <= self.max_error else f"the error is {error:.2g}, above {self.max_error:g}"
        rtol, atol = DEFAULTS.get(expected.dtype, FLOAT32)
        rtol = rtol if self.rtol is None else self.rtol
        atol = atol if self.atol is None else self.atol
        if self.is_default:
            atol += NOISE_FACTOR * expected.noise
        with np.errstate(all="ignore"):
            close = np.isclose(_wide(ours), _wide(theirs), rtol, atol, equal_nan=True)
        return _describe(~close, ours, theirs, f" by more than rtol={rtol:g}, atol={atol:.2g}")


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference over that of `expected`. NaNs and infinities must be the same."""
    ours, theirs = _wide(actual).ravel(), _wide(expected).ravel()
    if ours.shape != theirs.shape:
        return math.inf
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    with np.errstate(all="ignore"):
        distance = float(np.linalg.norm(ours - theirs))
        return distance / (float(np.linalg.norm(theirs)) or 1.0)


def _wide(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        return array.astype(np.result_type(array.dtype, np.float64))


def _describe(wrong: NDArray[Any], ours: NDArray[Any], theirs: NDArray[Any], limit: str) -> str:
    if not wrong.any():
        return ""
    with np.errstate(all="ignore"):
        gaps = np.where(wrong, np.nan_to_num(np.abs(_wide(ours) - _wide(theirs)), nan=np.inf), -1)
    worst = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return (
        f"{wrong.sum()} of {wrong.size} elements differ{limit}; "
        f"at {list(worst)} it is {ours[worst]!s}, but should be {theirs[worst]!s}"
    )
