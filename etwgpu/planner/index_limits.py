"""Shaders do their index arithmetic in int32. A call at which that would not be exact is refused.

Sums and products may wrap on the way. What must fit are the parameters, and the indices that are divided,
compared or used as numbers.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.plan.plan import Check
from etwgpu.shaders.kernel import Kernel

INT32_MAX = 2**31 - 1
_MESSAGE = (
    "a size or an integer argument takes index arithmetic up to {}, but the GPU's stops at "
    f"{INT32_MAX}. Pass smaller ones"
)


def index_checks(kernels: Sequence[Kernel]) -> list[Check]:
    """For kernels that run in one submit."""
    by_route: dict[Size, dict[Size, None]] = defaultdict(dict)
    for routine in dict.fromkeys(kernel.routine for kernel in kernels):
        for size in (*routine.params, *routine.exact_indices):
            if sym.low(size) < -INT32_MAX - 1 or sym.high(size) > INT32_MAX:
                # int32 reaches one further below zero.
                bound = _magnitude(size) if sym.indices(size) else sym.max(size, -size - 1)
                by_route[routine.when][bound] = None
    checks = []
    for when, magnitudes in by_route.items():
        largest = _largest(list(magnitudes))
        fits = sym.where(when, largest <= INT32_MAX, 1)
        if fits == 0:
            raise Unsupported(_MESSAGE.format(sym.low(largest)).removesuffix(". Pass smaller ones"))
        if fits != 1:
            checks.append(Check(fits, _MESSAGE, (largest,)))
    return checks


def _largest(sizes: list[Size]) -> Size:
    if len(sizes) == 1:
        return sizes[0]
    return sym.max(_largest(sizes[: len(sizes) // 2]), _largest(sizes[len(sizes) // 2 :]))


@lru_cache(maxsize=4096)
def _magnitude(size: Size) -> Size:
    """A bound on its distance from zero over all its indices, in terms of the dynamic sizes."""
    if not sym.indices(size):
        return sym.max(size, -size)
    above: list[Size] = []
    below: list[Size] = []
    for factors, scale in sym.by_index(size).items():
        bound = _magnitude(scale) * sym.product(map(_atom_magnitude, factors))
        either_sign = any(atom.lo < 0 for atom in factors)
        if either_sign or sym.high(scale) > 0:
            above.append(bound)
        if either_sign or sym.low(scale) < 0:
            below.append(bound)
    return sym.max(sym.total(above), sym.total(below))


def _atom_magnitude(atom: sym.Atom) -> Size:
    if atom.op in ("positive", "zero"):
        return 1
    if atom.op == "index":
        return sym.max(atom.args[0] - 1, 0)
    if atom.op == "mod":
        return sym.min(_magnitude(atom.args[1]), max(-atom.lo, atom.hi))
    if atom.op == "floordiv":
        dividend, divisor = atom.args
        is_plain = not sym.indices(divisor) and sym.low(divisor) >= 0
        return sym.ceil_div(_magnitude(dividend), divisor) if is_plain else _magnitude(dividend)
    return sym.min(sym.max(*map(_magnitude, atom.args[-2:])), max(-atom.lo, atom.hi))
