"""Follows dimensions that eager squeezes away at some calls: dynamic ones, whenever their size is 1.

Export traces the case that they stay. That serves as long as ops mean the same with and without the
dimension, and a result then drops it. Any other op refuses the call at which the two would differ.
"""

from collections.abc import Sequence
from typing import Any

from etwgpu.ir import shapes, sym
from etwgpu.ir.tensor import Map, Tensor, variables

Dims = frozenset[int]

_SQUEEZES = ("aten.squeeze_copy.dims", "aten.squeeze_copy.dim", "aten.squeeze_copy.default")
# These see only the elements in their order.
_RANK_BLIND = (
    "aten.view_copy.default",
    "aten.view.default",
    "aten._unsafe_view.default",
    "aten.sym_numel.default",
    "aten.sym_size.int",
    "aten._local_scalar_dense.default",
    "aten._assert_tensor_metadata.default",
)
_MESSAGE = (
    "a dynamic dimension has size {}, so eager squeezes it away before this op, but export traced it as "
    "kept. Squeeze only dimensions of a fixed size, as in x.squeeze(-1), and export again"
)


def follow(op: str, args: Sequence[Any], operands: Sequence[tuple[Tensor, Dims]], result: Any) -> Dims:
    """The optional dimensions of an op's first result, given those of its tensor operands.

    Dimensions count from the end, as negative numbers.
    """
    if op in _SQUEEZES:
        return _after_squeeze(args, *operands[0])
    optional = frozenset().union(*(dims for _, dims in operands))
    if not optional or op in _RANK_BLIND:
        return frozenset()
    if isinstance(result, Tensor):
        first = operands[0][0]
        if _is_elementwise(result, [x for x, _ in operands]):
            return _after_broadcast(operands, optional)
        if optional == operands[0][1] and max(optional) < -_trailing_dims(op, args):
            return optional
        if len(operands) == 1 and result.rank == 0 and first.rank > 0 and not any(args[1:2]):
            return frozenset()  # A reduction of everything.
    _refuse(operands)
    return frozenset()


def _after_squeeze(args: Sequence[Any], x: Tensor, optional: Dims) -> Dims:
    named = range(x.rank) if len(args) < 2 else [args[1]] if isinstance(args[1], int) else args[1]
    chosen = {x.axis(dim) for dim in named} if x.rank else set()
    if len(chosen) < x.rank:
        # Which dimension a number names depends on those that are already gone.
        _refuse([(x, frozenset(d for d in optional if any(n >= 0 or n <= d for n in named)))])
    kept = [dim for dim in range(x.rank) if dim not in chosen or x.shape[dim] != 1]
    return frozenset(
        position - len(kept)
        for position, dim in enumerate(kept)
        if (dim in chosen or dim - x.rank in optional) and sym.eq(x.shape[dim], 1) != 0
    )


def _is_elementwise(result: Tensor, operands: Sequence[Tensor]) -> bool:
    if result in operands:
        return len(operands) == 1
    if not isinstance(result, Map) or result.rank != max(x.rank for x in operands):
        return False
    if any(part.op == "size" and sym.indices(part.sizes[0]) for part in result.parts):
        return False
    index = variables(result.shape)
    return all(
        read.detail in operands
        and read.sizes == shapes.broadcast_index(index, read.detail.shape, result.shape)
        for read in result.reads
    )


def _after_broadcast(operands: Sequence[tuple[Tensor, Dims]], optional: Dims) -> Dims:
    """Broadcasting aligns the last dimensions, so a missing one must not shift any that meets another."""
    unlike = [(x, dims) for x, dims in operands if dims != optional and x.rank >= -max(optional)]
    if not unlike:
        return optional
    if any(dims != frozenset(range(-x.rank, len(dims) - x.rank)) for x, dims in operands):
        _refuse(operands)
    # Only leading dimensions go, and those that some operand always has come back.
    return frozenset(d for d in optional if all(d in dims or x.rank < -d for x, dims in operands))


def _trailing_dims(op: str, args: Sequence[Any]) -> float:
    """How many of its first operand's last dimensions the op looks at."""
    if op == "aten.linear.default" and args[1].rank == 2:
        return 1
    if op in ("aten._softmax.default", "aten._log_softmax.default") and args[1] < 0:
        return int(-args[1])
    if op in ("aten.native_layer_norm.default", "aten.rms_norm.default"):
        return len(args[1])
    return float("inf")


def _refuse(operands: Sequence[tuple[Tensor, Dims]]) -> None:
    for x, dims in operands:
        for dim in sorted(dims):
            shapes.require(1 - sym.eq(x.shape[dim], 1), _MESSAGE, x.shape[dim])
