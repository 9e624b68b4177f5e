"""The primitives beside `Map`. Each has a kernel generator, which inlines its operands."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import F32, I32, limits, widened
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Tensor


class Primitive(Tensor):
    """A tensor that is always the root of a kernel."""

    def arguments(self) -> tuple[object, ...]:
        """What its constructor took."""
        raise NotImplementedError

    def with_operands(self, new: Callable[[Tensor], Tensor]) -> Tensor:
        def visit(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(visit, value))
            return new(value) if isinstance(value, Tensor) else value

        if all(new(operand) is operand for operand in self.operands):
            return self
        return type(self)(*visit(self.arguments()))

    def recipe(self) -> Hashable:
        # NaN is unequal to itself.
        return type(self).__name__, *(repr(x) if isinstance(x, float) else x for x in self.arguments())


class Reduce(Primitive):
    """`op` ("add", "mul", "max" or "min") over `dims`, which stay with size one."""

    def __init__(self, op: str, source: Tensor, dims: tuple[int, ...]) -> None:
        super().__init__([1 if d in dims else size for d, size in enumerate(source.shape)], source.dtype)
        self.op = op
        self.source = source
        self.dims = dims
        self.operands = (source,)

    def arguments(self) -> tuple[object, ...]:
        return self.op, self.source, self.dims


class Matmul(Primitive):
    """`[*batch, m, k]` times `[*batch, k, n]`, summed in float32 or int32, as befits `b`."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__((*a.shape[:-1], b.shape[-1]), widened(b.dtype))
        self.a = a
        self.b = b
        self.operands = (a, b)

    def arguments(self) -> tuple[object, ...]:
        return self.a, self.b


# In a normed product's scale, the sum of a row of its terms.
ROW_TOTAL = expr.parameter(0, F32)


class NormedMatmul(Matmul):
    """A product of one row, times `scale`: a formula of `ROW_TOTAL`. `terms` has the shape of `a`."""

    def __init__(self, a: Tensor, b: Tensor, terms: Tensor, scale: Expr) -> None:
        super().__init__(a, b)
        self.terms = terms
        self.scale = scale
        self.operands = (a, b, terms)

    def arguments(self) -> tuple[object, ...]:
        return self.a, self.b, self.terms, self.scale


# In an attention's score, the product of a query and a key.
DOT = expr.parameter(0, F32)


class Attention(Primitive):
    """`softmax(score(q @ k.T)) @ v` over equal batch dimensions, without storing the scores.

    `score` is a formula of `DOT` and, as its further parameters, of one element of each of `terms`,
    which have the shape of the scores. The usual one is `DOT * scale + bias`.

    With `causal`, query `i` sees the keys up to `i + causal`. A query that sees no key gives
    `empty_row_value`: zero for fused attention, NaN for a plain softmax. `key_range` has, for each
    query, how many keys at the front and at the back the score hides; they are not even read.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        score: Expr,
        terms: tuple[Tensor, ...],
        causal: Size | None,
        empty_row_value: float,
        key_range: Tensor | None = None,
    ) -> None:
        super().__init__((*q.shape[:-1], v.shape[-1]), F32)
        self.q = q
        self.k = k
        self.v = v
        self.score = score
        self.terms = terms
        self.causal = causal
        self.empty_row_value = empty_row_value
        self.key_range = key_range
        self.operands = tuple(x for x in (q, k, v, *terms, key_range) if x is not None)

    def arguments(self) -> tuple[object, ...]:
        return (
            self.q,
            self.k,
            self.v,
            self.score,
            self.terms,
            self.causal,
            self.empty_row_value,
            self.key_range,
        )

    def score_of(self, dot: Expr, terms: Sequence[Expr]) -> Expr:
        return expr.applied(self.score, [dot, *terms])

    @property
    def sizes(self) -> Index:
        return self.shape if self.causal is None else (*self.shape, self.causal)


class Scatter(Primitive):
    """`base`, with `op` ("set", "add", "mul", "max" or "min") of each of `values` applied to it.

    `offsets` has the shape of `values` and counts elements of `base`; a negative one is skipped.
    Threads run in any order, so "set" must not get two different values for one offset.
    Its kernel writes only those elements, so the planner gives it memory that holds `base`.
    """

    def __init__(self, op: str, base: Tensor, offsets: Tensor, values: Tensor) -> None:
        super().__init__(base.shape, base.dtype)
        self.op = op
        self.base = base
        self.offsets = offsets
        self.values = values
        self.operands = (base, offsets, values)

    def arguments(self) -> tuple[object, ...]:
        return self.op, self.base, self.offsets, self.values


class Scan(Primitive):
    """The running `op` ("add", "mul", "max" or "min") along the last dimension, inclusive."""

    def __init__(self, op: str, source: Tensor) -> None:
        super().__init__(source.shape, source.dtype)
        self.op = op
        self.source = source
        self.operands = (source,)

    def arguments(self) -> tuple[object, ...]:
        return self.op, self.source


class Recurrence(Primitive):
    """`[batch, steps + 1, states, units]`: the `initial` states, and those after each step.

    At a step, `weights`, of `[gates, units, units]`, multiply the first state. `update` has a formula for
    each state, whose parameters are a unit's products, its states, and its element of each of `terms`.
    Those are `[batch, steps, units]`.
    """

    def __init__(
        self, initial: Tensor, weights: Tensor, terms: tuple[Tensor, ...], update: tuple[Expr, ...]
    ) -> None:
        batch, states, units = initial.shape
        super().__init__((batch, terms[0].shape[1] + 1, states, units), F32)
        self.initial = initial
        self.weights = weights
        self.terms = terms
        self.update = update
        self.operands = (initial, weights, *terms)

    def arguments(self) -> tuple[object, ...]:
        return self.initial, self.weights, self.terms, self.update


class Greedy(Primitive):
    """Goes through some items in order, and keeps each that is in conflict with none that it has kept.

    `fields` are vectors with an element for each item. The parameters of `conflict` are the earlier item's
    fields and then the later one's. The result is their count and their positions; the rest is undefined.
    """

    def __init__(self, fields: tuple[Tensor, ...], conflict: Expr) -> None:
        super().__init__((fields[0].numel + 1,), I32)
        self.fields = fields
        self.conflict = conflict
        self.operands = fields

    def arguments(self) -> tuple[object, ...]:
        return self.fields, self.conflict


class UserCode(NamedTuple):
    """`etwgpu.custom.kernel` says what these mean."""

    op: str
    body: str
    header: str
    threads: int


class UserKernel(Primitive):
    """A user's WGSL, which runs at each point of `grid`. `given` has the op's arguments with their names."""

    def __init__(
        self, code: UserCode, shape: Index, dtype: DType, grid: Index, given: tuple[tuple[str, Any], ...]
    ) -> None:
        super().__init__(shape, dtype)
        self.code = code
        self.grid = grid
        self.given = given
        self.operands = tuple(value for _, value in given if isinstance(value, Tensor))

    def arguments(self) -> tuple[object, ...]:
        return self.code, self.shape, self.dtype, self.grid, self.given

    @property
    def sizes(self) -> Index:
        return (*self.shape, *self.grid, *(value for _, value in self.given if isinstance(value, Sym)))


def identity(op: str, dtype: DType) -> Expr:
    """The result of a reduction over nothing."""
    least, most = limits(dtype)
    return expr.const({"add": 0, "mul": 1, "max": least, "min": most}[op], dtype)
