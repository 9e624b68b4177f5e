"""The value of one element, as an immutable expression. Equal expressions are one object."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.promotion import BOOL, F32, I32, I64, U32, kind, limits, promote, widened
from etwgpu.ir.sym import Size, Sym

Number: TypeAlias = bool | int | float | Sym
Index: TypeAlias = tuple[Size, ...]

# They take a quantized weight's code out of a word.
UNPACKING = frozenset({"nibble", "field"})
PREDICATES = frozenset({"lt", "le", "eq", "isnan"})
_C64 = DType.complex64
_INTEGERS = (I32, U32, I64)
_NUMBERS = (*_INTEGERS, F32)
# The scalar functions, and the register types for which shaders have them.
FUNCTIONS: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "mul", "eq"), (BOOL, *_NUMBERS, _C64)),
    **dict.fromkeys(("sub", "neg"), (*_NUMBERS, _C64)),
    **dict.fromkeys(("lt", "le", "max", "min"), (BOOL, *_NUMBERS)),
    **dict.fromkeys(("abs", "quotient", "fmod"), _NUMBERS),
    **dict.fromkeys(("and", "or", "xor", "not"), (BOOL, *_INTEGERS)),
    **dict.fromkeys(("shl", "shr"), _INTEGERS),
    **dict.fromkeys(("div", "isnan"), (F32, _C64)),
    **dict.fromkeys(("complex", "imag"), (_C64,)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "saturate", "settled", "copysign"), (F32,)),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid"), (F32,)),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2"), (F32,)),
    **dict.fromkeys(("erf", "erfc", "normal_cdf"), (F32,)),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), (F32,)),
    **dict.fromkeys(("sqrt", "rsqrt", "hypot", "fma", "fmax"), (F32,)),
    "pow": (I32, I64, F32),
    **dict.fromkeys(("nibble", "field"), (I32,)),
    "scramble": (I64,),
}
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


class Arithmetic:
    """Python's operators for `Expr` and `Tensor`. `==` stays identity; use `eq`."""

    __slots__ = ()
    dtype: DType

    def _apply(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | Number) -> Self:
        return self._apply("add", self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self._apply("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self._apply("mul", self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self._apply("div", other, self)

    def __neg__(self) -> Self:
        return self._apply("neg", self)

    def __lt__(self, other: Self | Number) -> Self:
        return self._apply("lt", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self._apply("le", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self._apply("lt", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self._apply("le", other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self._apply("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self._apply("or", self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self._apply("xor", self, other)

    def __invert__(self) -> Self:
        return self._apply("not", self)

    def __lshift__(self, other: Self | Number) -> Self:
        return self._apply("shl", self, other)

    def __rshift__(self, other: Self | Number) -> Self:
        return self._apply("shr", self, other)

    def __radd__(self, other: Number) -> Self:
        return self + other

    def __rmul__(self, other: Number) -> Self:
        return self * other

    def eq(self, other: Self | Number) -> Self:
        return self._apply("eq", self, other)

    def call(self, op: str, *others: Self | Number) -> Self:
        """A function of the shader library: `x.call("erf")` runs `erf_f32`."""
        return self._apply(op, self, *others)

    def __bool__(self) -> bool:
        raise Unsupported("this argument must be a fixed number, but depends on tensor data")


class Expr(Arithmetic):
    """`op` of `args`. The ops that are not arithmetic use `sizes` and `detail` too:

    const (`detail`), size (`sizes[0]`), read (tensor `detail` at `sizes`), cast, bitcast,
    select, branch, after, checked (against `sizes[0]`, with the message `detail`), sum (over the variable
    `detail`), and parameter (number `detail` of a formula that `applied` fills in).
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op", "sizes")

    op: str
    args: tuple[Expr, ...]
    sizes: Index
    detail: Any

    def _apply(self, op: str, *operands: Any) -> Self:
        return apply(op, *operands)  # type: ignore[return-value]

    def to(self, dtype: DType) -> Expr:
        """Eager's conversion: floats truncate, narrow integers wrap, halves round to even."""
        if dtype is self.dtype:
            return self
        if self.op == "const":
            return const(self.detail, dtype)
        if self.op == "cast" and _lossless(self.args[0].dtype, self.dtype):
            return self.args[0].to(dtype)
        return make("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        """The same 32 bits as another type."""
        if self.op == "bitcast":
            return self.args[0].bitcast(dtype)
        return self if dtype is self.dtype else make("bitcast", dtype, (self,))

    def __repr__(self) -> str:
        parts = [*self.args, *self.sizes]
        if self.detail is not None:
            parts.append(self.detail)
        return f"{self.op}:{self.dtype}({', '.join(map(repr, parts))})"


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), sizes: Index = (), detail: Any = None) -> Expr:
    """An expression exactly as given: no promotion and no folding."""
    key = (op, dtype, args, sizes, repr(detail) if op == "const" else detail)
    made = _interned.get(key)
    if made is None:
        made = _interned[key] = Expr()
        made.op = op
        made.dtype = dtype
        made.args = args
        made.sizes = sizes
        made.detail = detail
    return made


def _lossless(source: DType, target: DType) -> bool:
    if source is BOOL or (kind(source) == 2 and target is F32):
        return True
    return kind(source) == kind(target) == 1 and promote(source, target) is target


def const(value: float, dtype: DType) -> Expr:
    if dtype is BOOL:
        return make("const", dtype, detail=bool(value))
    if kind(dtype) == 1:
        least, most = map(int, limits(dtype))
        whole = int(value) if math.isfinite(value) else least
        return make("const", dtype, detail=(whole - least) % (most - least + 1) + least)
    with np.errstate(over="ignore"):
        rounded = np.float32(np.float16(value) if dtype is DType.float16 else value)
    if dtype is DType.bfloat16 and math.isfinite(rounded):
        bits = int(rounded.view(np.uint32))
        rounded = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return make("const", dtype, detail=float(rounded))


def type_of(value: Arithmetic | Number) -> DType:
    if isinstance(value, Arithmetic):
        return value.dtype
    return BOOL if isinstance(value, bool) else F32 if isinstance(value, float) else I64


def of(value: Expr | Number, dtype: DType) -> Expr:
    """A number, a size, an index or another expression as a `dtype` value."""
    if isinstance(value, Expr):
        return value.to(dtype)
    if not isinstance(value, Sym):
        return const(value, dtype)
    if dtype is BOOL:
        return _size(1 - sym.eq(value, 0) if value.lo < 0 or value.hi > 1 else value, BOOL)
    atom = sym.as_atom(value)
    if atom and atom.op == "symbol" and atom.source is not None and dtype is not I32:
        # The number is still on the GPU, so using it there saves the read-back. An int32 is for index
        # arithmetic, and only the host can see that the number fits.
        return of(atom.source.at(), dtype)
    fixed = sym.by_index(value).get((), 0)
    if dtype is I32 or max(-value.lo, value.hi) < 2**31 or (value.indices and not sym.is_wide(fixed)):
        return _size(value, I32).to(dtype)
    # Shaders take sizes as int32.
    if value.indices:
        return (of(value - fixed, I64) + fixed).to(dtype)
    if kind(dtype) >= 2:
        return _size(sym.through_floats("$0 bits", value), I32).bitcast(F32).to(dtype)
    upper, lower = value // 2**32, (value + 2**31) % 2**32 - 2**31
    return (_size(upper, I32).to(I64) * 2**32 + _size(lower, I32).to(U32)).to(dtype)


def _size(value: Size, dtype: DType) -> Expr:
    return const(value, dtype) if isinstance(value, int) else make("size", dtype, sizes=(value,))


def _common(operands: tuple[Expr | Number, ...]) -> DType:
    """Numbers adapt to the expressions beside them, unless they are of a higher kind."""
    typed = [widened(x.dtype) for x in operands if isinstance(x, Expr)]
    dtype = typed[0] if typed else BOOL
    for other in typed:
        dtype = promote(dtype, other)
    return max(dtype, *map(type_of, operands), key=kind)


def apply(op: str, *operands: Expr | Number) -> Expr:
    """Arithmetic in the operands' common register type."""
    dtype = _common(operands)
    if op == "div" and kind(dtype) < 2:
        dtype = F32
    args = tuple(of(x, dtype) for x in operands)
    if op in PREDICATES and dtype is I64 and all(map(_fits_32_bits, args)):
        args = tuple(x.to(I32) for x in args)
    folded = _fold(op, dtype, args)
    if folded is not None:
        return folded
    if dtype not in FUNCTIONS[op] and dtype not in (DType.float64, DType.complex128):
        raise Unsupported(f"the GPU has no {op} for {dtype}")
    return make(op, BOOL if op in PREDICATES else dtype, args)


def _fits_32_bits(x: Expr) -> bool:
    if x.op == "const":
        return bool(-(2**31) <= x.detail < 2**31)
    return x.op == "cast" and _lossless(x.args[0].dtype, I32)


def _fold(op: str, dtype: DType, args: tuple[Expr, ...]) -> Expr | None:
    values = [x.detail if x.op == "const" else None for x in args]
    if op == "isnan" and (kind(dtype) < 2 or values[0] is not None):
        return const(values[0] is not None and math.isnan(values[0]), BOOL)
    if op == "not" and dtype is BOOL and values[0] is not None:
        return const(not values[0], BOOL)
    if len(args) != 2:
        return None
    # Adding a float zero is left alone: it turns -0.0 into 0.0.
    neutral = {"mul": 1, "div": 1, "or": 0, "shl": 0, "shr": 0, "sub": 0}.get(op)
    if op == ("and" if dtype is BOOL else "add") and kind(dtype) < 2:
        neutral = int(dtype is BOOL)
    if neutral is not None and values[1] == neutral:
        return args[0]
    if neutral is not None and values[0] == neutral and op in ("mul", "add", "and", "or"):
        return args[1]
    return None


def _choice(op: str, condition: Expr | Size, a: Expr | Number, b: Expr | Number) -> Expr:
    same = isinstance(a, Expr) and isinstance(b, Expr) and a.dtype is b.dtype
    dtype = type_of(a) if same else _common((a, b))
    test = of(condition, BOOL)
    yes = of(a, dtype)
    no = of(b, dtype)
    if test.op == "const" or yes is no:
        return yes if yes is no or test.detail else no
    return make(op, dtype, (test, yes, no))


def select(condition: Expr | Size, a: Expr | Number, b: Expr | Number) -> Expr:
    """`a` where the condition holds, else `b`. Both are computed."""
    return _choice("select", condition, a, b)


def branch(condition: Expr | Size, a: Expr | Number, b: Expr | Number) -> Expr:
    """Like `select`, but only the chosen side is computed: the other may read out of bounds."""
    return _choice("branch", condition, a, b)


def total(name: str, count: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """The float32 sum of `term(n)` for `n` in `range(count)`, where the count may be data.

    `name` tells `n` from that of a sum around this one. Materialize a tensor that has such a loop.
    """
    return make("sum", F32, (count.to(I32), term(make("variable", I32, detail=name)).to(F32)), detail=name)


def checked(position: Expr, size: Size, message: str, *, wrap: bool = False) -> Expr:
    """`position` as an int32 in `range(size)`; with `wrap`, a negative one counts from the end.

    Outside that range the call fails with `message`, whose two `{}` are the position and the size.
    """
    return make("checked", I32, (position.to(I64),), (size,), (message, wrap))


def after(effect: Expr, value: Expr) -> Expr:
    """`value`, with the checks in `effect` made even where `value` does not depend on them."""
    return make("after", value.dtype, (effect, value))


def as_index(position: Expr, size: Size) -> Size:
    """An integer value, which must lie in `range(size)`, for use in index arithmetic."""
    position = position.to(I32)
    if position.op in ("const", "size"):
        return position.sizes[0] if position.sizes else int(position.detail)
    return sym.index("data", size, position)


def children(node: Expr) -> tuple[Expr, ...]:
    """Its arguments, and then the values behind its data-dependent indices."""
    found = [atom for size in node.sizes for atom in sym.indices(size) if atom.source is not None]
    return (
        (*node.args, *(atom.source for atom in sorted(found, key=lambda a: a.rank))) if found else node.args
    )


def walk(root: Expr) -> Iterator[Expr]:
    """Every subexpression once."""
    seen = {root}
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        for child in children(node):
            if child not in seen:
                seen.add(child)
                stack.append(child)


def parameter(number: int, dtype: DType) -> Expr:
    return make("parameter", dtype, detail=number)


def applied(formula: Expr, values: Sequence[Expr]) -> Expr:
    """`formula` with `values` in place of its parameters."""
    return substitute(formula, {parameter(n, value.dtype): value for n, value in enumerate(values)})


def substitute(root: Expr, replaced: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, {}, _unchanged, replaced)


def moved(root: Expr, bound: dict[sym.Atom, Size]) -> Expr:
    """`root` with the index variables in `bound` replaced."""
    return rewrite(root, bound, _unchanged)


def moved_index(index: Size, bound: dict[sym.Atom, Size]) -> Size:
    """The same for an index, which may be gathered from tensors that are read at those variables."""
    return as_index(moved(_size(index, I32), bound), sym.high(index) + 1)


def _unchanged(tensor: Any, index: Index) -> Expr:
    return make("read", tensor.dtype, sizes=index, detail=tensor)


def rewrite(
    root: Expr,
    bound: dict[sym.Atom, Size],
    read: Callable[[Any, Index], Expr],
    replaced: Mapping[Expr, Expr] | None = None,
) -> Expr:
    """`root` with the index variables in `bound` replaced, and each read replaced by `read` of it."""
    done = dict(replaced or {})
    atoms = dict(bound)

    def leaf(atom: sym.Atom) -> Size:
        if atom.op == "index" and atom.source is not None:
            return as_index(visit(atom.source), atom.args[0])
        return sym.of(atom)

    def may_change(size: Size) -> bool:
        return any(bound or atom.source is not None for atom in sym.indices(size))

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuilt(node)
        return done[node]

    def rebuilt(node: Expr) -> Expr:
        sizes = tuple(sym.substitute(s, leaf, atoms) if may_change(s) else s for s in node.sizes)
        if node.op == "read":
            return read(node.detail, sizes)
        if node.op == "size":
            return _size(sizes[0], node.dtype)
        if node.op in ("select", "branch"):
            test = visit(node.args[0])
            if test.op == "const":
                return visit(node.args[1 if test.detail else 2])
        args = tuple(map(visit, node.args))
        if args == node.args and sizes == node.sizes:
            return node
        if node.op == "cast":
            return args[0].to(node.dtype)
        if node.op in _REFOLDED:
            return apply(node.op, *args)
        return make(node.op, node.dtype, args, sizes, node.detail)

    return visit(root)


_REFOLDED = PREDICATES | {"add", "sub", "mul", "div", "and", "or", "not", "shl", "shr"}
