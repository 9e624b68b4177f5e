"""A net under all lowerings: shapes and arguments that would read outside a tensor are refused.

Export gives only graphs that eager can run, but a file may say anything, and shaders run unchecked.
"""

from collections.abc import Container, Iterable, Iterator, Sequence

from etwgpu.ir import shapes, sym
from etwgpu.ir.expr import Index
from etwgpu.ir.primitives import Attention, Matmul, Scatter
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor


def new_tensors(results: Iterable[object], known: Container[Tensor]) -> list[Tensor]:
    """Those among `results`, and all that they are made from, up to the `known` ones."""
    found: dict[Tensor, None] = {}
    stack = [value for value in results if isinstance(value, Tensor)]
    while stack:
        if (tensor := stack.pop()) not in known and tensor not in found:
            found[tensor] = None
            stack += tensor.operands
    return list(found)


def require_in_bounds(tensor: Tensor) -> None:
    if isinstance(tensor, Map):
        _require_reads(tensor)
    elif isinstance(tensor, Matmul):
        _require_shape(tensor.b, (*tensor.a.shape[:-2], tensor.a.shape[-1], tensor.shape[-1]))
    elif isinstance(tensor, Scatter):
        _require_shape(tensor.values, tensor.offsets.shape)
    elif isinstance(tensor, Attention):
        *batch, queries, width = tensor.q.shape
        keys = tensor.k.shape[-2]
        _require_shape(tensor.k, (*batch, keys, width))
        _require_shape(tensor.v, (*batch, keys, tensor.shape[-1]))
        for term in tensor.terms:
            _require_shape(term, (*batch, queries, keys))


def _require_shape(operand: Tensor, shape: Sequence[Size]) -> None:
    shapes.same(operand.rank, len(shape), "the ranks of the operands")
    for size, needed in zip(operand.shape, shape, strict=True):
        shapes.same(size, needed, "the sizes of the operands")


def _require_reads(tensor: Map) -> None:
    """A read in a branch has that branch's condition, and the shader clamps an index that is data."""
    for read in tensor.reads:
        for index, size in zip(read.sizes, read.detail.shape, strict=True):
            if sym.never_negative(index) and sym.never_negative(size - 1 - index):
                continue
            if tensor.branch_depths[read] or any(atom.source is not None for atom in sym.indices(index)):
                continue
            for reached in _extremes(index):
                inside = (reached >= 0) * (reached < size)
                message = "its arguments reach element {} of a dimension of size {}"
                shapes.require(sym.where(_is_empty(tensor.shape), 1, inside), message, reached, size)


def _extremes(index: Size) -> Iterator[Size]:
    """Two values that `index` does take: its least and its greatest, if it is monotonic."""
    falling = {
        atom
        for factors, scale in sym.by_index(index).items()
        for factor in factors
        for atom in factor.indices
        if sym.typical(scale) < 0
    }
    for highest in (False, True):
        corner = {
            atom: atom.args[0] - 1 if highest != (atom in falling) else 0 for atom in sym.indices(index)
        }
        yield sym.substitute(index, sym.of, corner)


def _is_empty(shape: Index) -> Size:
    return sym.total(sym.eq(size, 0) for size in shape) > 0
