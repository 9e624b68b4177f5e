"""Inputs with the example's shapes and with other values, made so that a model is likely to accept them.

Rows, columns and so on change places as wholes, which keeps indices in range and distinct, and a distribution
a distribution. Floats are halved, which keeps their sign, keeps probabilities below 1, and rounds nothing.
What is sorted may be offsets or boundaries, so it stays sorted.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

Change = Callable[[torch.Tensor, torch.Generator], torch.Tensor]


def candidates(call: Any) -> Iterator[tuple[str, Any]]:
    """Calls that differ from `call`, each with what was done to it. Take the first that eager accepts."""
    seen = [call]
    for description, change in _CHANGES.items():
        other = _changed(call, change)
        if not any(same(other, earlier) for earlier in seen):
            seen.append(other)
            yield description, other


def same(one: Any, other: Any) -> bool:
    """Whether two calls have equal arguments."""
    left, right = pytree.tree_leaves(one), pytree.tree_leaves(other)
    return len(left) == len(right) and all(map(_same_leaf, left, right))


def _same_leaf(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return a is b or (type(a) is type(b) and bool(a == b))
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _changed(call: Any, change: Change) -> Any:
    generator = torch.Generator().manual_seed(0)

    def changed(x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x
        # Narrow types lack most ops. The copy keeps the layout, by which eager picks some kernels.
        wide = x.detach().to(torch.complex128 if x.is_complex() else _widest(x))
        return torch.empty_like(x).copy_(change(wide, generator))

    return pytree.tree_map_only(torch.Tensor, changed, call)


def _widest(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.is_floating_point() else torch.int64


def _new_values(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if (x == x.flatten()[0]).all():
        return _varied_constant(x, generator)
    x = _shuffled(x, generator)
    if x.dtype == torch.int64 and not _is_sorted(x) and all(_repeats_along(x, dim) for dim in range(x.dim())):
        # A shuffle alone would keep every sum and count.
        flat = x.flatten().clone()
        flat[flat.argmax()] = flat.min()
        return flat.view(x.shape)
    return x


def _shuffled(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    dims = range(x.dim() - 1) if _is_sorted(x) else range(x.dim())
    for dim in dims:
        order = torch.randperm(x.shape[dim], generator=generator)
        x = x.index_select(dim, order.roll(1) if _is_sorted(order) else order)
    return _halved(x, generator)


def _halved(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if x.dtype == torch.int64 or (x.is_floating_point() and (_is_mask(x) or _is_distribution(x))):
        return x
    return x / 2


def _reversed(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return x.flip(list(range(x.dim())))


_CHANGES: dict[str, Change] = {
    "other values": _new_values,
    "shuffled values": _shuffled,
    "halved floats": _halved,
    "reversed values": _reversed,
}


def _varied_constant(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Values between zero and the constant, which may be the largest that is valid."""
    constant = x.flatten()[0].item()
    if x.dtype != torch.int64:
        eighths = torch.randint(1, 8, x.shape, generator=generator).to(x.dtype) / 8
        return eighths * (constant or 1)
    if abs(constant) > 1:
        return torch.randint(1, abs(int(constant)), x.shape, generator=generator) * x.sign()
    # A mask. Padding comes last, and leaves something in each row.
    length = x.shape[-1] if x.dim() else 1
    return torch.where(torch.arange(length) < length // 2, x, 1 - x.abs()).reshape(x.shape)


def _is_sorted(x: torch.Tensor) -> bool:
    return x.dim() > 0 and not x.is_complex() and not (x[..., 1:] < x[..., :-1]).any()


def _repeats_along(x: torch.Tensor, dim: int) -> bool:
    return x.shape[dim] == 1 or bool((x.sort(dim).values.diff(dim=dim) == 0).any())


def _is_mask(x: torch.Tensor) -> bool:
    zeros = x == 0
    ones = x == 1
    return bool((zeros | ones).all() and zeros.any() and ones.any())


def _is_distribution(x: torch.Tensor) -> bool:
    sums = (x.sum(dim) for dim in range(x.dim()) if x.shape[dim] > 1)
    return bool((x >= 0).all()) and any(((total - 1).abs() < 1e-3).all() for total in sums)
