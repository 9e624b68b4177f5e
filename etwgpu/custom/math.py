"""The functions that a formula may use beside Python's operators. They mean what torch's do."""

import functools

from etwgpu.ir import expr
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.promotion import F32


def _of_floats(name: str, *operands: Expr | Number) -> Expr:
    return expr.apply(name, *(expr.of(x, F32) for x in operands))


where = expr.select
abs = functools.partial(expr.apply, "abs")
equal = functools.partial(expr.apply, "eq")
isnan = functools.partial(expr.apply, "isnan")
maximum = functools.partial(expr.apply, "max")
minimum = functools.partial(expr.apply, "min")
fmod = functools.partial(expr.apply, "fmod")
floor = functools.partial(_of_floats, "floor")
ceil = functools.partial(_of_floats, "ceil")
round = functools.partial(_of_floats, "round")
pow = functools.partial(_of_floats, "pow")
sqrt = functools.partial(_of_floats, "sqrt")
rsqrt = functools.partial(_of_floats, "rsqrt")
exp = functools.partial(_of_floats, "exp")
expm1 = functools.partial(_of_floats, "expm1")
log = functools.partial(_of_floats, "log")
log1p = functools.partial(_of_floats, "log1p")
sin = functools.partial(_of_floats, "sin")
cos = functools.partial(_of_floats, "cos")
atan2 = functools.partial(_of_floats, "atan2")
tanh = functools.partial(_of_floats, "tanh")
sigmoid = functools.partial(_of_floats, "sigmoid")
erf = functools.partial(_of_floats, "erf")
