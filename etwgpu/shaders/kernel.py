"""One dispatch, and what the planner may know about it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.plan.plan import Shader
from etwgpu.shaders.wgsl.routine import Fault, Routine
from etwgpu.shaders.wgsl.storage import Storage

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Choice(Generic[T_co]):
    """The one that was taken of some ways to solve `problem`, which is the tuner's key."""

    problem: str
    candidates: Sequence[T_co]
    taken: T_co


@dataclass(frozen=True)
class Family:
    """Kernels of one family need about as many registers, so in one dispatch none slows another."""

    kind: Literal["light", "gemv", "tiled", "recurrence"]
    variant: Hashable = None


LIGHT = Family("light")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its bindings are the segments of `storages` in order, then the parameters."""

    routine: Routine
    source: str
    # The one in each slot of the routine, and then the status if that has faults.
    storages: tuple[Storage, ...]
    fault_numbers: Mapping[Fault, int]
    # For people only.
    label: str
    flops: Size
    # None if it never shares a dispatch.
    family: Family | None
    # Whether other products share its left operand. Its tile was then chosen for all of them at once.
    has_partners: bool
    choices: tuple[Choice[object], ...]
    # Conditions on the live sizes. A call that breaks one is planned again, with its sizes as typical.
    guards: tuple[Size, ...]
    user_op: str = ""

    @property
    def writes(self) -> tuple[bool, ...]:
        """For each of `storages`."""
        return (*self.routine.writes, True) if self.routine.faults else self.routine.writes

    @property
    def params(self) -> tuple[Size, ...]:
        return self.routine.params

    @property
    def groups(self) -> Size:
        return sym.where(self.routine.when, self.routine.groups, 0)

    @property
    def features(self) -> tuple[str, ...]:
        """The WebGPU features that it needs."""
        return tuple(sorted(self.routine.features))

    @property
    def trusted(self) -> bool:
        # Our kernels keep their indices in range. But on a CPU driver a mistake would end the process.
        return not self.routine.target.software and not self.user_op

    @property
    def problem(self) -> str:
        """The problems that it solves, one to a line."""
        return "\n".join(choice.problem for choice in self.choices)

    @property
    def shader(self) -> Shader:
        writes = tuple(w for s, w in zip(self.storages, self.writes, strict=True) for _ in range(s.segments))
        extensions = tuple(sorted(self.routine.extensions))
        return Shader(self.source, writes, self.trusted, self.features, extensions, self.user_op)
