"""The order of each tensor's dimensions in memory. A Map takes it over from what it reads.

So the result of a convolution, a matrix product with a column for each channel, keeps the tensors
after it channels-last, and no transposition is ever stored.
"""

from collections.abc import Sequence
from functools import lru_cache

from etwgpu.ir import sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Reduce
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, variables
from etwgpu.planner.dataflow import Flow, viewed
from etwgpu.planner.fusion import Fusion

Strides = Sequence[float]


def layouts(flow: Flow, fusion: Fusion) -> tuple[dict[Tensor, tuple[int, ...]], dict[Tensor, Strides]]:
    """The order of each stored tensor, and the typical strides of every tensor."""
    orders: dict[Tensor, tuple[int, ...]] = {}
    strides: dict[Tensor, Strides] = {}
    for tensor in flow.tensors:
        order = tuple(range(tensor.rank))
        if isinstance(tensor, Map) and tensor.order is not None:
            order = tensor.order
        elif isinstance(tensor, Map | Reduce) and tensor.operands:
            if isinstance(tensor, Reduce):
                found = strides[tensor] = strides[tensor.source]
            else:
                found = strides[tensor] = _inherited(tensor, _main_read(tensor, flow, fusion), strides)
            order = tuple(sorted(order, key=lambda dim: -found[dim]))
        if tensor in fusion.stored or tensor not in strides:
            orders[tensor] = order
            strides[tensor] = dense_strides(tensor, order)
    return orders, strides


@lru_cache(maxsize=4096)
def _value(size: Size, index: sym.Atom | None = None, at: int = 0) -> int:
    """With `index` at `at`, and the others at zero."""

    # A dynamic size counts as two at least: a size of one would hide its place in the order.
    def leaf(atom: sym.Atom) -> int:
        if atom.op == "index":
            return at if atom is index else 0
        return max(atom.hint, 2)

    return int(sym.substitute(size, leaf))


def dense_strides(tensor: Tensor, order: Sequence[int]) -> Strides:
    strides = [0] * tensor.rank
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(_value(tensor.shape[dim]), 1)
    return strides


def _main_read(tensor: Map, flow: Flow, fusion: Fusion) -> Expr:
    """That of the largest activation, and among equals of one in the same kernel."""

    def weight(read: Expr) -> tuple[int, bool, bool]:
        operand = read.detail
        fused = tensor in fusion.home and fusion.home.get(operand) is fusion.home[tensor]
        return 0 if operand in flow.constant else _value(operand.numel), fused, operand.rank > 1

    read = viewed(tensor)
    return max(tensor.reads, key=weight) if read is None else read


def _inherited(tensor: Map, read: Expr, strides: dict[Tensor, Strides]) -> Strides:
    result = [0.0] * tensor.rank
    for dim, variable in reversed(list(enumerate(variables(tensor.shape)))):
        atom = sym.as_atom(variable)
        extent = _value(tensor.shape[dim])
        moving = [
            (i, stride) for i, stride in zip(read.sizes, strides[read.detail]) if atom in sym.indices(i)
        ]
        for step in (1, max(extent - 1, 1)):
            distance = sum((_value(i, atom, step) - _value(i)) * stride for i, stride in moving)
            result[dim] = result[dim] or abs(distance) / step
        if not result[dim] and read.detail.rank == tensor.rank and _is_gathered(read.sizes[dim]):
            result[dim] = strides[read.detail][dim]
        if not result[dim]:
            # Nothing in memory moves with it, so it goes just outside the next dimension.
            result[dim] = result[dim + 1] * _value(tensor.shape[dim + 1]) if dim + 1 < tensor.rank else 0.5
    return result


def _is_gathered(index: Size) -> bool:
    return any(atom.source is not None for atom in sym.indices(index))
