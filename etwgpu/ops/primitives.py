"""The primitives beside `Map`. Each has a kernel template, which inlines its operands."""

import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from etwgpu.ops import expr, shapes
from etwgpu.ops.dtypes import BOOL, F32, I32, I64, limits, widened
from etwgpu.ops.expr import Expr, Index
from etwgpu.ops.tensor import Tensor, build, full
from etwgpu.serialization import sym
from etwgpu.serialization.dtype import DType
from etwgpu.serialization.sym import Size

# One workgroup reduces a row. Longer rows than this are cut up where that fills the GPU.
LONG_ROW = 1 << 15
# The next item's name, and its typical value if one is known. `lower` restarts it for each graph.
ITEMS: ContextVar[Iterator[tuple[str, int | None]]] = ContextVar("items")


class Primitive(Tensor):
    """A tensor that is always the root of a kernel."""

    # An operand from `Tensor.stored`, whose memory the kernel changes in place.
    overwrites: Tensor | None = None


class Reduce(Primitive):
    """`op` ("add", "mul", "max" or "min") over `dims`, which stay with size one."""

    def __init__(self, op: str, source: Tensor, dims: tuple[int, ...]) -> None:
        super().__init__([1 if d in dims else size for d, size in enumerate(source.shape)], source.dtype)
        self.op, self.source, self.dims = op, source, dims
        self.operands = (source,)


class Matmul(Primitive):
    """`[*batch, m, k]` times `[*batch, k, n]`, summed in float32 or int32."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__((*a.shape[:-1], b.shape[-1]), widened(a.dtype))
        self.a, self.b = self.operands = (a, b)


class Attention(Primitive):
    """`softmax(q @ k.T * scale + bias) @ v` over equal batch dimensions, without storing the scores.

    With `causal`, query `i` sees the keys up to `i + causal`. A query that sees no key gives
    `blind`: zero for fused attention, NaN for a plain softmax. `spans` has, for each query, how many
    keys at the front and at the back the bias hides; they are not even read.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        scale: float,
        causal: Size | None,
        blind: float,
        spans: Tensor | None = None,
    ) -> None:
        super().__init__((*q.shape[:-1], v.shape[-1]), F32)
        self.q, self.k, self.v, self.bias = q, k, v, bias
        self.scale, self.causal, self.blind = scale, causal, blind
        self.spans = spans
        self.operands = tuple(x for x in (q, k, v, bias, spans) if x is not None)

    @property
    def sizes(self) -> Index:
        return self.shape if self.causal is None else (*self.shape, self.causal)


def item(x: Tensor, lo: int = -sym.INT64_MAX - 1, hi: Size = sym.INT64_MAX, hint: int = 1) -> Size:
    """The one integer in `x` as a size. It is read back only if the host needs it."""
    name, seen = next(ITEMS.get(iter([("item", None)])))
    return sym.symbol(name, lo, sym.high(hi), hint if seen is None else seen, x.reshape().to(I64).stored())


def identity(op: str, dtype: DType) -> Expr:
    """The result of a reduction over nothing."""
    least, most = limits(dtype)
    return expr.const({"add": 0, "mul": 1, "max": least, "min": most}[op], dtype)


def reduce(op: str, x: Tensor, dims: Iterable[int]) -> Tensor:
    """`op` over `dims`, which stay with size one, in the register type. NaN wins a max or a min."""
    x = x.widen()
    axes = tuple(sorted({x.axis(dim) for dim in dims})) if x.rank else ()
    shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    extents = [x.shape[dim] for dim in axes]
    length, nothing = sym.product(extents), identity(op, x.dtype)
    if length == 1:
        return x
    if x.numel == 0:
        return full(shape, nothing.detail, x.dtype)
    typical, rows = sym.typical(length), sym.typical(sym.product(shape))
    if typical <= LONG_ROW * min(max(rows // 8, 1), 32):
        return Reduce(op, x, axes)

    count = 1 << min(math.ceil(math.log2(typical / 4096)), 11)
    piece = sym.ceil_div(length, 4 * count) * 4

    def element(*index: Size) -> Expr:
        flat = index[-2] * piece + index[-1]
        inner = dict(zip(axes, shapes.unflatten(flat, extents), strict=True))
        return expr.branch(flat < length, x.at(*(inner.get(d, index[d]) for d in range(x.rank))), nothing)

    partial = Reduce(op, build((*shape, count, piece), element), (x.rank + 1,))
    return Reduce(op, partial.without(-1), (x.rank,)).without(-1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product over the last two dimensions, in the register type; the others broadcast."""
    depth = shapes.same(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    if b.rank == 2 and a.rank > 2:
        rows = a.reshape(sym.product(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, a.shape[-2], depth), b.expand(*batch, depth, b.shape[-1])
    if a.numel == 0 or b.numel == 0 or depth == 1 or widened(a.dtype) not in (F32, I32):
        op = "max" if a.dtype is BOOL else "add"
        return reduce(op, a.unsqueeze(-1) * b.unsqueeze(-3), [-2]).without(-2)
    return Matmul(a, b)
