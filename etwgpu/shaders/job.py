"""What the planner asks of a kernel generator, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from etwgpu.ir import sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, bind
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import Target
from etwgpu.shaders.wgsl.storage import Storage

if TYPE_CHECKING:
    from etwgpu.shaders.wgsl.module import Module

T = TypeVar("T")
G = TypeVar("G", bound=Callable[..., "list[Kernel]"])

# A generator takes the root tensor and its `Job`.
GENERATORS: dict[type[Tensor], Callable[[Any, Job], list[Kernel]]] = {}
# The roots whose kernels finish each element through `Job.results`, and so can take on later Maps.
WITH_EPILOGUE: set[type[Tensor]] = set()
# Debian 12's software driver ends a thread's loops after 65,535 iterations in all.
MAX_ITERATIONS = 60_000


def generates(root: type[Tensor], *, epilogue: bool = False) -> Callable[[G], G]:
    def register(generator: G) -> G:
        GENERATORS[root] = generator
        WITH_EPILOGUE.update([root] * epilogue)
        return generator

    return register


@dataclass(frozen=True, eq=False)
class Kernel:
    """One dispatch. Its bindings are the segments of `storages` in order, then the parameters."""

    source: str
    storages: tuple[Storage, ...]
    writes: tuple[bool, ...]
    params: tuple[Size, ...]
    groups: Size
    label: str
    flops: Size
    trusted: bool
    problem: str
    # The WebGPU features that it needs.
    features: tuple[str, ...]
    module: Module

    @property
    def shader(self) -> Shader:
        writes = tuple(w for s, w in zip(self.storages, self.writes) for _ in range(s.segments))
        return Shader(self.source, writes, self.trusted, self.features)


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
    # The candidate to take for each problem that `Job.choose` may meet, and the problems it met.
    choices: Mapping[str, int] = field(default_factory=dict)
    problems: dict[str, int] = field(default_factory=dict)
    faults: dict[tuple[str, Size], int] = field(default_factory=dict)
    guards: dict[Size, None] = field(default_factory=dict)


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
    # The problem that the kernels being made solve, if there was a choice.
    problem: str = ""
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
        return {
            self.storage(t): [
                (self.position(t, index), self.value(t, index, known)) for index, known in lanes
            ]
            for t in (self.stored if only is None else only)
        }

    def guard(self, condition: Size) -> None:
        """Plans again, with the live sizes as the typical ones, before a call that breaks `condition`."""
        if condition != 1:
            self.context.guards[condition] = None

    def limit_loops(self, iterations: Size) -> None:
        if self.target.software:
            self.guard(iterations <= MAX_ITERATIONS)

    def choose(self, problem: str, candidates: Sequence[T]) -> T:
        """The first of some equivalent ways to do `problem`, unless tuning found a faster one."""
        self.problem, self.context.problems[problem] = problem, len(candidates)
        return candidates[self.context.choices.get(problem, 0) % len(candidates)]
