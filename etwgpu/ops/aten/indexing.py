"""Reads at positions that tensors give."""

from collections.abc import Sequence

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import BOOL, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.aten.cumulative import nonzero
from etwgpu.ops.registry import lowers

MASKS = (BOOL, DType.uint8)


def within(position: Expr, x: Tensor, dim: int, wrap: bool = False) -> Expr:
    """`position` as a checked index into dimension `dim` of `x`."""
    if kind(position.dtype) != 1:
        raise Unsupported(f"an index must be an integer, but is {position.dtype}")
    message = f"index {{}} is out of range for dimension {dim} with size {{}}"
    return expr.checked(position, x.shape[dim], message, wrap=wrap)


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else x.unsqueeze(0)


class Selection:
    """The elements `x[indices]`: index tensors broadcast to `picked`, which starts at dimension `front`."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None], wrap: bool = True) -> None:
        columns: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in MASKS:
                columns.append(index)
                continue
            found = nonzero(index)
            for dim, size in enumerate(index.shape):
                shapes.same(size, x.shape[len(columns)], "the sizes of a mask and of the indexed tensor")
                columns.append(found.narrow(1, dim, 1).without(1))
            if not index.rank:
                raise Unsupported("a mask must have a dimension")
        given = {dim: column for dim, column in enumerate(columns) if column is not None}
        self.x = x
        self.wrap = wrap
        self.picked = shapes.broadcast(*(column.shape for column in given.values()))
        self.columns = {dim: column.expand(*self.picked) for dim, column in given.items()}
        self.front = min(given) if max(given) - min(given) < len(given) else 0
        others = [size for dim, size in enumerate(x.shape) if dim not in given]
        self.shape = (*others[: self.front], *self.picked, *others[self.front :])

    def chosen(self, pick: Index) -> dict[int, Expr]:
        """The position in each indexed dimension."""
        return {dim: within(c.at(*pick), self.x, dim, self.wrap) for dim, c in self.columns.items()}

    def pick(self, index: Index) -> Index:
        return index[self.front : self.front + len(self.picked)]

    def source(self, *index: Size) -> list[Size | Expr]:
        chosen = self.chosen(self.pick(index))
        others = iter(index[: self.front] + index[self.front + len(self.picked) :])
        return [chosen[dim] if dim in chosen else next(others) for dim in range(self.x.rank)]


@lowers("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    selection = Selection(x, indices)
    return x.view(selection.shape, selection.source)


@lowers("aten.index_select.default")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    rows, index = at_least_1d(x), at_least_1d(index)
    result = rows.reindex(dim, index.numel, lambda i: within(index.at(i), rows, x.axis(dim)))
    return result if x.rank else result.reshape()


@lowers("aten.embedding.default")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    def source(*index: Size) -> tuple[Expr, Size]:
        message = "index {} is out of range for an embedding of {} rows"
        return expr.checked(indices.at(*index[:-1]), weight.shape[0], message), index[-1]

    return weight.view((*indices.shape, weight.shape[1]), source)


def along(x: Tensor, dim: int, index: Tensor, at: Index) -> tuple[Size | Expr, ...]:
    """The element of `x` that element `at` of a gather's or a scatter's `index` names."""
    for d, (size, room) in enumerate(zip(index.shape, x.shape, strict=True)):
        shapes.require(d == dim or size <= room, "the index has size {} where the tensor has {}", size, room)
    return (*at[:dim], within(index.at(*at), x, dim), *at[dim + 1 :])


@lowers("aten.gather.default")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if index.numel == 0:
        return index.to(x.dtype)
    x, rows = at_least_1d(x), at_least_1d(index)
    return x.view(rows.shape, lambda *at: along(x, x.axis(dim), rows, at)).reshape(*index.shape)
