"""Which buffers of a file's methods are the same. The runtime knows a buffer only by its name and type."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from etwgpu.errors import ExportError


class Buffer(NamedTuple):
    name: str
    tensor: torch.Tensor
    written: bool


class Place(NamedTuple):
    """Where a tensor's elements are in memory."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def buffer_name(spec: InputSpec) -> str:
    """The name of one of the model's buffers, and nothing for any other input."""
    # ExecuTorch turns the Python scalars in a graph into buffers too.
    own = spec.kind == InputKind.BUFFER and not str(spec.target).startswith("_lifted_tensor_constant")
    return str(spec.target) if own else ""


def stored_tensor(program: ExportedProgram, spec: InputSpec) -> Any:
    target = str(spec.target)
    return program.state_dict[target] if target in program.state_dict else program.constants[target]


def place(tensor: Any) -> Place | None:
    """None for what has no memory of its own."""
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor):
        return None
    if tensor.layout != torch.strided or not tensor.numel() or not tensor.data_ptr():
        return None
    return Place(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype)


def shared_names(methods: Mapping[str, Sequence[Buffer]]) -> dict[str, dict[str, str]]:
    """For each method, the name in the file of each of its buffers that some method writes to.

    A tensor that has several names keeps the first.
    """
    names: dict[Place, str] = {}
    groups: dict[tuple[str, torch.dtype, torch.Size], list[tuple[str, Buffer]]] = {}
    for method, buffers in methods.items():
        for buffer in buffers:
            where = place(buffer.tensor)
            name = names.setdefault(where, buffer.name) if where else buffer.name
            groups.setdefault((name, buffer.tensor.dtype, buffer.tensor.shape), []).append((method, buffer))
    check_apart([buffer for buffers in methods.values() for buffer in buffers])

    shared: dict[str, dict[str, str]] = {method: {} for method in methods}
    for (name, *_), group in groups.items():
        if not any(buffer.written for _, buffer in group):
            continue
        first_method, first = group[0]
        for method, buffer in group:
            if not _same_values(first.tensor, buffer.tensor):
                raise ExportError(
                    f"The methods {first_method!r} and {method!r} would share the buffer {name!r}, but they "
                    f"give it different values. Rename one of the two buffers."
                )
            shared[method][buffer.name] = name
    return shared


def check_apart(buffers: Sequence[Buffer]) -> None:
    """Refuses a buffer that is written to, and has some of its elements in common with another."""
    by_storage: dict[int, list[Buffer]] = {}
    for buffer in buffers:
        if place(buffer.tensor):
            by_storage.setdefault(buffer.tensor.untyped_storage().data_ptr(), []).append(buffer)
    for neighbours in by_storage.values():
        for a, b in itertools.combinations(neighbours, 2):
            if (
                (a.written or b.written)
                and place(a.tensor) != place(b.tensor)
                and _overlap(a.tensor, b.tensor)
            ):
                raise ExportError(
                    f"{a.name!r} and {b.name!r} are overlapping views of one tensor, and the model writes "
                    f"to {(a if a.written else b).name!r}. A file cannot hold that: register one buffer, "
                    f"and take the views of it inside the method."
                )


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return place(a) == place(b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if _span(a).stop <= _span(b).start or _span(b).stop <= _span(a).start:
        return False
    taken = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool)

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return taken.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
