"""Checks a call's inputs against their declared types, and finds the values of the symbols."""

from collections.abc import Mapping, Sequence

import numpy as np

from etwgpu.errors import InputError
from etwgpu.ir import sym
from etwgpu.ir.graph import InputSpec, TensorType
from etwgpu.runtime.player.player import Argument
from etwgpu.runtime.tensor import DeviceTensor

_TENSORS = (np.ndarray, DeviceTensor)


class Binder:
    """`bind`, which is skipped for inputs of the same shapes and dtypes as the last."""

    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self._specs = specs
        self._last: tuple[object, Mapping[str, int]] = None, {}

    def symbols(self, inputs: Sequence[Argument]) -> Mapping[str, int]:
        kinds = [(x.shape, x.dtype) if isinstance(x, _TENSORS) else (type(x), x) for x in inputs]
        seen, symbols = self._last
        if kinds != seen:
            symbols = bind(self._specs, inputs)
            self._last = kinds, symbols
        return symbols


def wrong_dtype(name: str, got: object, wanted: object) -> InputError:
    return InputError(f"{name}: the dtype is {got}, but this file takes {wanted}. Convert it first.")


def bind(specs: Sequence[InputSpec], inputs: Sequence[Argument]) -> dict[str, int]:
    """The value of each symbol, if the inputs fit."""
    if len(inputs) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise InputError(f"This program takes {len(specs)} inputs ({names}), but got {len(inputs)}.")
    sizes = [size for spec, value in zip(specs, inputs, strict=True) for size in _sizes(spec, value)]
    symbols: dict[str, int] = {}
    origins: dict[str, str] = {}
    # A derived size, like 2 * n + 1, gives its symbol a value only where no size is the symbol itself.
    for what, size, got in sorted(sizes, key=lambda entry: sym.as_atom(entry[1]) is None):
        if (linear := sym.as_linear(size)) and linear[0].name not in symbols:
            atom, scale, offset = linear
            if not sym.low(size) <= got <= sym.high(size) or (got - offset) % scale:
                fits = f"{sym.low(size)} " + ("or more" if atom.hi > 1 << 60 else f"to {sym.high(size)}")
                if scale != 1:
                    fits += f" in steps of {scale}"
                raise InputError(
                    f"{what} is {got}, but this file takes {fits}. "
                    "Pass a size in that range, or export again with a wider Dim."
                )
            symbols[atom.name] = (got - offset) // scale
            origins[atom.name] = f"{what} is {got}"
    for what, size, got in sizes:
        if isinstance(size, int):
            if got != size:
                raise InputError(
                    f"{what} is {got}, but this file takes {size}. "
                    "To vary it, export again with dynamic_shapes."
                )
        elif got != (wanted := sym.evaluate(size, symbols)):
            causes = " and ".join(sorted(origins.get(atom.name, "") for atom in sym.symbols(size)))
            raise InputError(f"{what} is {got}, but it must be {wanted}, since {causes}.")
    return symbols


def _sizes(spec: InputSpec, value: Argument) -> list[tuple[str, sym.Size, int]]:
    """Each size of an input: its name for the caller, what the graph says, and what came."""
    if not isinstance(spec.type, TensorType):
        if not isinstance(value, int | np.integer):
            raise InputError(f"{spec.name}: expected an integer, but got {type(value).__name__}.")
        return [(f"{spec.name}: the value", spec.type, int(value))]
    if not isinstance(value, np.ndarray | DeviceTensor):
        raise InputError(f"{spec.name}: expected a tensor, but got {type(value).__name__}.")
    dtype = spec.type.dtype
    shape = spec.type.shape
    if value.dtype != (dtype if isinstance(value, DeviceTensor) else dtype.numpy):
        raise wrong_dtype(spec.name, value.dtype, dtype)
    if len(value.shape) != len(shape):
        raise InputError(
            f"{spec.name}: the shape is {list(value.shape)}, but this file takes {len(shape)} dimensions."
        )
    return [(f"{spec.name}: dimension {i}", size, value.shape[i]) for i, size in enumerate(shape)]
