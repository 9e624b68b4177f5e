"""Which float operands a compiler must take as they were rounded.

Metal compiles with fast-math, and other drivers regroup too. `s + (1 - mask) * -1e9` then becomes
`(s - 1e9) + mask * 1e9`, which erases `s`, and the error term of a compensated sum becomes zero. Plain
sums and products stay free, since any order is as good for them.
"""

from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL

# Adding this much takes half of a number's digits.
LARGE = 2.0**12
_SUMS = ("add", "sub")
_REGROUPED = (*_SUMS, "mul", "div", "fma")


def is_fenced(operand: Expr, user: Expr) -> bool:
    if user.op in ("mul", "div", "quotient") and _may_be_known_zero(operand):
        # The compiler would fold the result, which may have been NaN or infinite.
        return True
    if operand.op not in _REGROUPED or user.op not in _REGROUPED:
        return False
    constants = [abs(arg.detail) for arg in operand.args if arg.op == "const"]
    if any(constant >= LARGE for constant in constants):
        return True
    if user.op in _SUMS:
        return operand.op in _SUMS and "sub" in (operand.op, user.op)
    # A mask's complement, whose factor may be large without being a constant.
    return operand.op == "sub" and 1 in constants


def may_be_zero_over_zero(node: Expr) -> bool:
    """Behind the same fence, two known zeros are still known to be equal."""
    return node.op in ("div", "quotient") and all(map(_may_be_known_zero, node.args))


def _may_be_known_zero(value: Expr) -> bool:
    """Compilers compute what depends on constants and conditions alone, for each side of a condition."""
    if value.op == "const":
        return bool(value.detail == 0)
    level = {value}
    while level:
        unknown = [part for part in level if part.op != "const" and part.dtype is not BOOL]
        if any(not part.args for part in unknown):
            return False
        level = {arg for part in unknown for arg in part.args}
    return True
