"""Generates the kernels of equal layers once. Writing shaders is most of the time that planning takes."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from etwgpu.ir import expr
from etwgpu.ir.tensor import Input, Map, Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels import generate
from etwgpu.shaders.wgsl.storage import Storage


class KernelMemo:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[list[Storage], list[Kernel]]] = {}
        self._stand_ins: dict[Hashable, Tensor] = {}

    def kernels(self, job: Job) -> list[Kernel]:
        """The job's kernels, whose guards and problems its context then has."""
        key, storages = self._form(job)
        if key not in self._made:
            kernels = generate(job)
            for kernel in kernels:
                job.context.record(kernel)
            self._made[key] = storages, kernels
            return kernels
        theirs, kernels = self._made[key]
        moved = {job.context.status: job.context.status, **dict(zip(theirs, storages, strict=True))}
        # What the kernels made for themselves, such as partial sums, is made anew.
        return [
            replace(k, storages=tuple(moved.setdefault(s, replace(s)) for s in k.storages)) for k in kernels
        ]

    def _form(self, job: Job) -> tuple[Hashable, list[Storage]]:
        """All that a generator can see of the job, with numbers in place of tensors; and its storages."""
        numbers: dict[Tensor, int] = {}
        storages: dict[Storage, int] = {}
        forms: list[Hashable] = []

        def number(tensor: Tensor) -> int:
            if tensor not in numbers:
                numbers[tensor] = len(numbers)
                place = job.context.storages.get(tensor)
                where = place and (storages.setdefault(place, len(storages)), *vars(place).values())
                how = making(tensor) if place is None or tensor in job.members else None
                about = (
                    tensor.shape,
                    tensor.dtype,
                    tuple(job.context.strides.get(tensor, ())),
                    job.members.get(tensor),
                )
                forms.append((numbers[tensor], where, how, about))
            return numbers[tensor]

        def stand_in(tensor: Tensor) -> Tensor:
            return self._stand_ins.setdefault(
                (number(tensor), tensor.shape, tensor.dtype), Input(tensor.shape, tensor.dtype)
            )

        def making(tensor: Tensor) -> Hashable:
            if isinstance(tensor, Map):
                return expr.rewrite(
                    tensor.body, {}, lambda read, at: expr.make("read", read.dtype, (), at, stand_in(read))
                )
            return type(tensor).__name__, tuple(
                (name, plain(value)) for name, value in vars(tensor).items() if name != "numel"
            )

        def plain(value: Any) -> Hashable:
            if isinstance(value, tuple | list):
                return tuple(map(plain, value))
            if isinstance(value, Tensor):
                return "tensor", number(value)
            # NaN equals nothing, and the two zeros equal each other.
            return repr(value) if isinstance(value, float) else value

        return (job.space, job.columns, plain(job.roots), plain(job.stored), tuple(forms)), list(storages)
