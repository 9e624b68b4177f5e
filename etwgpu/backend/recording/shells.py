"""Tensors without elements, and the shapes that ops give them."""

from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Shell(torch.Tensor):
    """It claims to be on the CPU, so that the small tensors which a model makes beside it are real.

    `weight` is the name of the parameter that it stands for, if any. `tied_to` is the first name of that
    parameter, where it has several.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    weight = ""
    tied_to = ""

    @staticmethod
    def of(shape: Any, dtype: torch.dtype, strides: Any = None) -> "Shell":
        shell: Shell = torch.Tensor._make_wrapper_subclass(
            Shell, shape, strides, dtype=dtype, device=torch.device("cpu")
        )
        return shell

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} needs the values of a tensor")

    def tolist(self) -> Any:
        return [row.tolist() for row in self.unbind()] if self.dim() else self.item()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Shell({self.dtype}, {list(self.shape)})"


def signature(value: Any) -> Any:
    """All of an argument on which a result's layout depends, as a key. It tells 1 from 1.0 and True."""
    if isinstance(value, torch.Tensor):
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    return type(value), value


def result_layouts(op: Any, args: Any, kwargs: dict[str, Any]) -> Layout | list[Layout]:
    def on_meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs["device"] = "meta"
    result = op(*args, **kwargs)
    return _layout(result) if isinstance(result, torch.Tensor) else [_layout(part) for part in result]


def _layout(x: torch.Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), x.dtype)
