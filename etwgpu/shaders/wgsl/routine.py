"""A kernel's code before it is printed.

Whatever a function shares with the rest of its shader is a `Symbol`, which has no name yet. So a
routine says what it binds and needs, and several can become one shader.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from etwgpu.ir.sym import Size
from etwgpu.plan.target import Target
from etwgpu.shaders.wgsl.storage import AccessKind

SHADER_F16 = "shader-f16"
SUBGROUPS = "subgroups"
SUBGROUP_MATRIX = "chromium-experimental-subgroup-matrix"
PACKED_DOT = "packed_4x8_integer_dot_product"


@dataclass(frozen=True)
class Accessor:
    """The function that reaches `width` words of the routine's storage number `slot`."""

    slot: int
    kind: AccessKind
    width: int


@dataclass(frozen=True)
class Parameter:
    """A dynamic size, which the player keeps current."""

    size: Size


@dataclass(frozen=True)
class Fault:
    """The number under which a bad index is reported in the status buffer."""

    message: str
    size: Size


@dataclass(frozen=True)
class WorkgroupArray:
    name: str
    element: str
    itemsize: int
    count: int


@dataclass(frozen=True)
class OwnFunction:
    name: str


@dataclass(frozen=True)
class LibraryFunction:
    name: str


Symbol: TypeAlias = Accessor | Parameter | Fault | WorkgroupArray | OwnFunction | LibraryFunction
Text: TypeAlias = tuple[str | Symbol, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    """Runs `body` in `groups` workgroups of `threads`, and only where the condition `when` holds.

    The body sees `group` and `thread`, numbered from zero, and the latter as the u32 `thread_number`.
    """

    target: Target
    threads: int
    groups: Size
    when: Size
    functions: tuple[Text, ...]
    body: Text
    symbols: tuple[Symbol, ...]
    # What it asks of the device, and of the WGSL language.
    features: frozenset[str]
    extensions: frozenset[str]
    # The indices that must fit int32, since they are divided, compared or used as numbers.
    exact_indices: tuple[Size, ...]
    has_barriers: bool

    @cached_property
    def accessors(self) -> tuple[tuple[Accessor, ...], ...]:
        """Those of each slot."""
        found = [symbol for symbol in self.symbols if isinstance(symbol, Accessor)]
        slots = sorted({accessor.slot for accessor in found})
        return tuple(tuple(accessor for accessor in found if accessor.slot == slot) for slot in slots)

    @cached_property
    def writes(self) -> tuple[bool, ...]:
        return tuple(any(accessor.kind != "load" for accessor in own) for own in self.accessors)

    @cached_property
    def params(self) -> tuple[Size, ...]:
        return tuple(symbol.size for symbol in self.symbols if isinstance(symbol, Parameter))

    @cached_property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(symbol for symbol in self.symbols if isinstance(symbol, Fault))

    @cached_property
    def arrays(self) -> tuple[WorkgroupArray, ...]:
        return tuple(symbol for symbol in self.symbols if isinstance(symbol, WorkgroupArray))

    @cached_property
    def library_calls(self) -> tuple[str, ...]:
        return tuple(symbol.name for symbol in self.symbols if isinstance(symbol, LibraryFunction))

    @property
    def threads_meet(self) -> bool:
        return self.has_barriers or SUBGROUPS in self.features
