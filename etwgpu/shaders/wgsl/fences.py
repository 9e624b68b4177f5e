"""Which float operands a compiler must take as they were rounded.

Metal compiles with fast-math, and other drivers regroup too. `s + (1 - mask) * -1e9` then becomes
`(s - 1e9) + mask * 1e9`, which erases `s`, and the error term of a compensated sum becomes zero. Plain
sums and products stay free, since any order is as good for them.
"""

from etwgpu.ir.expr import Expr

# Adding this much takes half of a number's digits.
LARGE = 2.0**12
_SUMS = ("add", "sub")
_REGROUPED = (*_SUMS, "mul", "div", "fma")


def is_fenced(operand: Expr, user: Expr) -> bool:
    if operand.op == "const":
        # A known zero folds a product or a quotient, whose result may have been NaN or infinite.
        return operand.detail == 0 and user.op in ("mul", "div", "quotient")
    if operand.op not in _REGROUPED or user.op not in _REGROUPED:
        return False
    constants = [abs(arg.detail) for arg in operand.args if arg.op == "const"]
    if any(constant >= LARGE for constant in constants):
        return True
    if user.op in _SUMS:
        return operand.op in _SUMS and "sub" in (operand.op, user.op)
    # A mask's complement, whose factor may be large without being a constant.
    return operand.op == "sub" and 1 in constants
