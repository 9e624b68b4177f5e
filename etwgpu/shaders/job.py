"""What the planner asks of a kernel generator, and what it gets back."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from etwgpu.errors import InputError
from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Attention, Matmul, NormedMatmul, Reduce, Scan
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, bind
from etwgpu.plan.target import Target
from etwgpu.shaders.kernel import Choice, Family, Kernel
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.printer import print_shader
from etwgpu.shaders.wgsl.storage import Storage

__all__ = ["WITH_EPILOGUE", "Job", "Kernel", "PlanContext"]

T = TypeVar("T")

# The roots whose kernels finish each element through `Job.results`, and so can take on later Maps.
WITH_EPILOGUE: frozenset[type[Tensor]] = frozenset({Map, Reduce, Scan, Matmul, NormedMatmul, Attention})
# In the position of a member that has two elements for each index of the space.
SIDE = sym.index("side", 2)
# Debian 12's software driver ends a thread's loops after 65,535 iterations in all.
MAX_ITERATIONS = 60_000


@dataclass
class PlanContext:
    """What all the kernels of a plan share."""

    target: Target
    # The bytes that partial results may take, where a kernel becomes two only because that is faster.
    split_k_bytes: int
    # Whether products may be taken in float16.
    half: bool
    # Where a tensor is in memory. One that is missing is computed by whoever reads it.
    storages: Mapping[Tensor, Storage]
    # Typical distances in memory along each dimension, of the tensor or of what it is made from.
    strides: Mapping[Tensor, Sequence[float]]
    status: Storage
    # The candidate to take for each problem that `Job.choose` may meet.
    choices: Mapping[str, int] = field(default_factory=dict)
    # The number of each fault of the kernels so far, by its message and size.
    faults: dict[tuple[str, Size], int] = field(default_factory=dict)
    # Of the kernels that were recorded: how many candidates each problem has, and the guards.
    problems: dict[str, int] = field(default_factory=dict)
    guards: dict[Size, None] = field(default_factory=dict)

    def record(self, kernel: Kernel) -> None:
        self.problems.update((choice.problem, len(choice.candidates)) for choice in kernel.choices)
        self.guards.update(dict.fromkeys(kernel.guards))


@dataclass
class Job:
    """A group of tensors that one kernel computes, of which it writes those in `stored`.

    The kernel runs over `space`. At `variables(space)` it has element `members[t]` of each member
    `t`, and a member reads the others only there. `roots` are the members that the kernel computes
    itself, and `earlier` those that it finds in memory; the rest are Maps of them.
    """

    context: PlanContext
    space: Index
    roots: list[Tensor]
    members: Mapping[Tensor, Index]
    stored: list[Tensor]
    # For a product: the columns of all those with its left operand, which may share its dispatch.
    columns: int = 0
    earlier: Sequence[Tensor] = ()
    _reads: dict[tuple[Tensor, Index], Expr] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.context.target

    def storage(self, tensor: Tensor) -> Storage:
        return self.context.storages[tensor]

    def order(self, tensor: Tensor) -> list[int]:
        """The dimensions from the slowest in memory to the fastest, without those of size one."""
        strides = self.context.strides[tensor]
        dims = [dim for dim, size in enumerate(tensor.shape) if size != 1]
        return sorted(dims, key=lambda dim: -strides[dim])

    def read(self, tensor: Tensor, index: Index) -> Expr:
        """An element of a tensor outside the group, in terms of loads."""
        key = (tensor, tuple(0 if size == 1 else i for i, size in zip(index, tensor.shape)))
        if key not in self._reads:
            if tensor in self.context.storages:
                self._reads[key] = self.storage(tensor).load(key[1]).to(tensor.dtype)
            else:
                assert isinstance(tensor, Map)
                self._reads[key] = tensor.inlined(key[1], self.read)
        return self._reads[key]

    def position(self, member: Tensor, index: Index) -> Index:
        """The element of `member` that belongs to `index` of the space."""
        moved = bind(self.space, index)
        return tuple(sym.substitute(i, sym.of, moved) for i in self.members[member])

    def value(self, member: Tensor, index: Index, known: dict[Tensor, Expr]) -> Expr:
        """That element's value. `known` holds the roots' values there, and gains the others."""
        if member in self.earlier:
            return self.read(member, self.position(member, index))
        if member not in known:
            assert isinstance(member, Map)

            def read(tensor: Tensor, at: Index) -> Expr:
                return self.value(tensor, index, known) if tensor in self.members else self.read(tensor, at)

            known[member] = member.inlined(self.position(member, index), read)
        return known[member]

    def results(
        self, lanes: Sequence[tuple[Index, dict[Tensor, Expr]]], only: Sequence[Tensor] | None = None
    ) -> dict[Storage, list[tuple[Index, Expr]]]:
        """What to write for some neighbouring indices of the space, given the roots' values at each."""
        return {self.storage(t): self.elements(t, lanes) for t in (self.stored if only is None else only)}

    def elements(
        self, member: Tensor, lanes: Sequence[tuple[Index, dict[Tensor, Expr]]]
    ) -> list[tuple[Index, Expr]]:
        """Those that belong to the lanes, each with its position."""
        found = [(self.position(member, index), self.value(member, index, known)) for index, known in lanes]
        side = sym.as_atom(SIDE)
        if side is None or not any(side in sym.indices(i) for i in self.members[member]):
            return found
        return [
            (tuple(sym.substitute(i, sym.of, {side: n}) for i in position), expr.moved(value, {side: n}))
            for n in range(2)
            for position, value in found
        ]

    def choose(self, problem: str, candidates: Sequence[T]) -> Choice[T]:
        """The first of some equivalent ways to do `problem`, unless tuning found a faster one."""
        # Tuning remembers a position, which means nothing among other candidates.
        problem = f"{problem} #{zlib.crc32(' '.join(map(str, candidates)).encode()):08x}"
        position = self.context.choices.get(problem, 0)
        if position not in range(len(candidates)):
            raise InputError(
                f"choices: {problem!r} has candidates 0 to {len(candidates) - 1}, but got {position}."
            )
        return Choice(problem, candidates, candidates[position])

    def kernel(
        self,
        module: Module,
        body: str,
        label: str,
        *,
        family: Family | None = None,
        flops: Size = 0,
        choice: Choice[object] | None = None,
        iterations: Size = 0,
    ) -> Kernel:
        """The kernel that runs `body`, in which a thread's loops go round `iterations` times at most."""
        routine = module.finish(body)
        known = self.context.faults
        fault_numbers = {f: known.setdefault((f.message, f.size), len(known) + 1) for f in routine.faults}
        within_limit = sym.where(routine.when, iterations, 0) <= MAX_ITERATIONS if self.target.software else 1
        return Kernel(
            routine=routine,
            source=print_shader(routine, module.storages, fault_numbers),
            storages=(*module.storages, self.context.status) if routine.faults else module.storages,
            fault_numbers=fault_numbers,
            label=label,
            flops=flops,
            family=family,
            has_partners=self.columns > sym.typical(self.space[-1]) if self.space else False,
            choices=() if choice is None else (choice,),
            guards=() if within_limit == 1 else (within_limit,),
        )
