"""A call's arguments and results, between eager's form and flat lists of arrays."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.ir.signature import Parameter, Signature, Tree
from etwgpu.ir.sym import Sym
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.graphs.binding import wrong_dtype
from etwgpu.runtime.methods import hugging_face
from etwgpu.runtime.tensor import DeviceTensor


class Record(dict[Any, Any]):
    """Results by name, which can also be read as attributes and by position."""

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no result {name!r}, only {list(self)}.")
        return self[name]


class Fields(tuple[Any, ...]):
    """A named tuple. `collections.namedtuple` would compile the names, which come from a file."""

    _fields: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"There is no result {name!r}, only {list(self._fields)}.")
        return self[self._fields.index(name)]


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of a call, in the order of `signature.inputs`."""
    tree = signature.arguments
    leaves: list[Any] = []
    if len(args) == 1 and hugging_face.is_batch(args[0]):
        batch = hugging_face.arrays_of(args[0])
        is_one_argument = signature.positional and tree.children[0].kind != "leaf"
        args, kwargs = ((batch,), kwargs) if is_one_argument else ((), {**batch, **kwargs})
    if len(args) > signature.positional or len(args) + len(kwargs) != len(tree.keys):
        raise _miscount(signature, args, kwargs)
    try:
        values = [*args, *[kwargs[name] for name in tree.keys[len(args) :]]]
    except KeyError:
        raise _miscount(signature, args, kwargs) from None
    for name, child, value in zip(tree.keys, tree.children, values):
        _gather(child, value, name, leaves)
    return leaves


def _miscount(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> InputError:
    names = signature.arguments.keys
    listed = [*names[: signature.positional], *(f"{name}=" for name in names[signature.positional :])]
    if len(args) > signature.positional:
        problem = f"got {len(args)} by position"
    elif extra := [name for name in kwargs if name not in names[len(args) :]]:
        problem = f"got {extra[0]} twice" if extra[0] in names else f"got the unknown {extra[0]}"
    else:
        problem = f"{next(name for name in names[len(args) :] if name not in kwargs)} is missing"
    count = "1 argument" if len(names) == 1 else f"{len(names)} arguments"
    return InputError(f"This method takes {count} ({', '.join(map(str, listed))}), but {problem}.")


def _gather(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(value)
        return
    keys = tree.keys or range(len(tree.children))
    if isinstance(value, Mapping) and set(value) == set(keys):
        parts = [value[key] for key in keys]
    elif isinstance(value, list | tuple) and len(value) == len(keys) and tree.kind != "dict":
        parts = list(value)
    elif tree.kind == "record" and all(isinstance(key, str) and hasattr(value, key) for key in keys):
        parts = [getattr(value, key) for key in tree.keys]
    else:
        wanted = f"a mapping with the keys {list(keys)}" if tree.keys else f"a sequence of {len(keys)} items"
        got = f" of {list(value)}" if isinstance(value, Mapping) else ""
        got = f" of {len(value)}" if isinstance(value, list | tuple) else got
        raise InputError(f"{path}: expected {wanted}, but got a {type(value).__name__}{got}.")
    for key, child, part in zip(keys, tree.children, parts):
        _gather(child, part, f"{path}.{key}", leaves)


def nest(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    parts = [nest(child, leaves) for child in tree.children]
    if tree.kind == "namedtuple":
        fields = Fields(parts)
        fields._fields = tree.keys
        return fields
    if output := hugging_face.output_class(tree.name):
        # Another release of transformers may have other fields.
        with contextlib.suppress(TypeError):
            return output(**dict(zip(tree.keys, parts)))
    if tree.kind in ("dict", "record"):
        return (dict if tree.kind == "dict" else Record)(zip(tree.keys, parts))
    return parts if tree.kind == "list" else tuple(parts)


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def convert(parameter: Parameter, value: Any) -> Any:
    """An argument as the runners take it. A Binder checks its dtype and sizes."""
    kind = parameter.type
    if isinstance(kind, TensorType):
        if is_torch(value):
            if str(value.dtype) != f"torch.{kind.dtype}":
                raise wrong_dtype(parameter.name, str(value.dtype).removeprefix("torch."), kind.dtype)
            try:
                return from_torch(value)
            except (TypeError, RuntimeError) as error:
                raise InputError(f"{parameter.name}: this tensor cannot be read: {error}") from error
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            return _bfloat16_bits(parameter.name, array) if kind.dtype is DType.bfloat16 else array
    elif not isinstance(kind, Sym):
        plain = value is None or isinstance(value, int | float | str | np.generic)
        if not plain or (value != kind and (value == value or kind == kind)):
            raise InputError(
                f"{parameter.name}: export fixed this argument at {kind!r}, but got "
                f"{repr(value) if plain else 'a ' + type(value).__name__}. Export again with that value."
            )
        return kind
    return int(value) if isinstance(value, np.integer) else value


def _bfloat16_bits(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """NumPy has no bfloat16 of its own, so float32 is rounded to it."""
    if array.dtype.name == "bfloat16":
        return array.view(np.uint16)
    if array.dtype != np.float32:
        raise wrong_dtype(name, array.dtype, "bfloat16 (from NumPy, float32)")
    bits = array.view(np.uint32).astype(np.uint64)
    return np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_torch(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    bits = tensor.detach().view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    array: NDArray[Any] = bits.numpy(force=True)
    return array


def to_torch(array: NDArray[Any], dtype: DType) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype is DType.bfloat16 else tensor


def to_numpy(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if dtype is DType.bfloat16 else array


def to_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, DeviceTensor) else value


def to_device(device: Device, array: NDArray[Any], dtype: DType) -> DeviceTensor:
    data = np.ravel(array).view(np.uint8)
    with device.use():
        tensor = DeviceTensor(device, dtype, array.shape)
        for i, segment in enumerate(tensor.segments):
            part = data[i * tensor.segment_bytes : (i + 1) * tensor.segment_bytes]
            device.driver.write(segment, 0, np.pad(part, (0, -part.size % 4)))
    return tensor


def check_written(parameters: Sequence[Parameter], leaves: Sequence[Any], position: int) -> None:
    """Refuses an argument that the model writes to, unless a copy written back means the same."""
    leaf = leaves[position]
    problem = f"{parameters[position].name}: the model writes to this argument, but"
    if _read_only(leaf):
        raise InputError(f"{problem} it is read-only. Pass a copy.")
    if not isinstance(leaf, DeviceTensor):
        strides = leaf.stride() if is_torch(leaf) else leaf.strides
        if 0 not in leaf.shape and any(size > 1 and not step for size, step in zip(leaf.shape, strides)):
            raise InputError(f"{problem} several of its elements share their memory. Pass a copy.")
    for i, other in enumerate(leaves):
        if i != position and _overlap(leaf, other):
            raise InputError(f"{problem} it shares memory with {parameters[i].name}. Pass a copy of one.")


def _read_only(leaf: Any) -> bool:
    if is_torch(leaf):
        return leaf.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()
    return isinstance(leaf, np.generic) or (isinstance(leaf, np.ndarray) and not leaf.flags.writeable)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, DeviceTensor):
        return a is b
    if is_torch(a) and not a.is_cpu:
        # NumPy cannot see another device's memory, so any two views of one storage count.
        return (
            is_torch(b) and a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        )
    a, b = (from_torch(x) if is_torch(x) and x.is_cpu else x for x in (a, b))
    return isinstance(b, np.ndarray) and np.shares_memory(a, b)


def overwrite(target: Any, value: NDArray[Any], dtype: DType) -> None:
    """Give the caller's tensor the value that the model wrote into it."""
    if isinstance(target, DeviceTensor):
        target.segments = to_device(target.device, value, dtype).segments
    elif is_torch(target):
        target.detach().copy_(to_torch(np.array(value), dtype))
    else:
        target[...] = to_numpy(value, dtype)
