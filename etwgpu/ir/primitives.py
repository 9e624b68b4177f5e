"""The primitives beside `Map`. Each has a kernel generator, which inlines its operands."""

from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import F32, limits, widened
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor


class Primitive(Tensor):
    """A tensor that is always the root of a kernel."""

    # An operand from `Tensor.materialized`, whose memory the kernel changes in place.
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
    `empty_row_value`: zero for fused attention, NaN for a plain softmax. `key_range` has, for each
    query, how many keys at the front and at the back the bias hides; they are not even read.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        scale: float,
        causal: Size | None,
        empty_row_value: float,
        key_range: Tensor | None = None,
    ) -> None:
        super().__init__((*q.shape[:-1], v.shape[-1]), F32)
        self.q, self.k, self.v, self.bias = q, k, v, bias
        self.scale, self.causal, self.empty_row_value = scale, causal, empty_row_value
        self.key_range = key_range
        self.operands = tuple(x for x in (q, k, v, bias, key_range) if x is not None)

    @property
    def sizes(self) -> Index:
        return self.shape if self.causal is None else (*self.shape, self.causal)


class Scatter(Primitive):
    """`base`, with `op` ("set", "add", "mul", "max" or "min") of each of `values` applied to it.

    `offsets` has the shape of `values` and counts elements of `base`; a negative one is skipped.
    Threads run in any order, so "set" must not get two different values for one offset.
    """

    def __init__(self, op: str, base: Tensor, offsets: Tensor, values: Tensor) -> None:
        super().__init__(base.shape, base.dtype)
        self.op, self.offsets, self.values = op, offsets, values
        self.overwrites = base.materialized()
        self.operands = (self.overwrites, offsets, values)


class Scan(Primitive):
    """The running `op` ("add", "mul", "max" or "min") along the last dimension, inclusive."""

    def __init__(self, op: str, source: Tensor) -> None:
        super().__init__(source.shape, source.dtype)
        self.op, self.source = op, source
        self.operands = (source,)


def identity(op: str, dtype: DType) -> Expr:
    """The result of a reduction over nothing."""
    least, most = limits(dtype)
    return expr.const({"add": 0, "mul": 1, "max": least, "min": most}[op], dtype)
