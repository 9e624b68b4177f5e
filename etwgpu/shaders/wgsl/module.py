"""One routine in the making."""

import itertools
from collections.abc import Sequence
from typing import Literal

from etwgpu.errors import Unsupported
from etwgpu.ir.sym import Size
from etwgpu.plan.target import Target
from etwgpu.shaders.wgsl import library
from etwgpu.shaders.wgsl.routine import (
    Accessor,
    Fault,
    LibraryFunction,
    OwnFunction,
    Parameter,
    Routine,
    Symbol,
    Text,
    WorkgroupArray,
)
from etwgpu.shaders.wgsl.storage import AccessKind, Storage

# Statements are put together as strings, in which a symbol is its number between two of these. WGSL
# has no such character.
_MARK = "`"


class Module:
    """Collects the fields of a `Routine`. A method that gives a string gives what to write in a statement."""

    def __init__(self, target: Target, threads: int, groups: Size, when: Size = 1) -> None:
        self.target = target
        self.threads = threads
        self.groups = groups
        self.when = when
        self.names = (f"v{n}" for n in itertools.count())
        self.features: set[str] = set()
        self.extensions: set[str] = set()
        self.exact_indices: dict[Size, None] = {}
        self._has_barriers = False
        self._slots: dict[Storage, int] = {}
        self._numbers: dict[Symbol, int] = {}
        self._functions: list[Text] = []

    @property
    def storages(self) -> tuple[Storage, ...]:
        """The one in each slot."""
        return tuple(self._slots)

    def size(self, size: Size) -> str:
        """A size without indices: a literal, or a parameter. No size enters WGSL in another way."""
        if not isinstance(size, int):
            return self._refer(Parameter(size))
        return f"{size:d}i" if 0 <= size < 2**31 else f"i32({(size + 2**31) % 2**32 - 2**31})"

    def accessor(self, place: Storage, kind: AccessKind, width: int = 1) -> str:
        """A function that `storage.declare` describes."""
        return self._refer(Accessor(self._slot(place), kind, width))

    def fault(self, message: str, size: Size) -> str:
        return self._refer(Fault(message, size))

    def workgroup_array(self, name: str, element: str, itemsize: int, count: int) -> str:
        return self._refer(WorkgroupArray(name, element, itemsize, count))

    def library_function(self, name: str) -> str:
        if name not in library.library():
            raise Unsupported(f"the shader library has no function {name}")
        return self._refer(LibraryFunction(name))

    def barrier(self, memory: Literal["workgroup", "storage"] = "workgroup") -> str:
        self._has_barriers = True
        return f"{memory}Barrier();"

    def declarations(self, text: str) -> None:
        """Adds text outside any function. Its names stay as they are, so the routine must stay alone."""
        self._functions.append((text,))

    def function(self, name: str, parameters: Sequence[str], body: str, returns: str = "") -> str:
        """Declares a function."""
        function = self._refer(OwnFunction(name))
        result = f" -> {returns}" if returns else ""
        self._functions.append(self._text(f"fn {function}({', '.join(parameters)}){result} {{\n{body}\n}}"))
        return function

    def include(self, routine: Routine, storages: Sequence[Storage], name: str) -> str:
        """Declares another routine, with these storages in its slots, as a function of `group` and `thread`.

        Equal workgroup arrays become one, so a workgroup may run only one of the routines included.
        """
        moved: dict[str | Symbol, Symbol] = {}
        for symbol in routine.symbols:
            own = symbol
            if isinstance(symbol, Accessor):
                own = Accessor(self._slot(storages[symbol.slot]), symbol.kind, symbol.width)
            elif isinstance(symbol, OwnFunction):
                own = OwnFunction(f"{name}_{symbol.name}")
            moved[symbol] = own
            self._refer(own)
        self.features |= routine.features
        self.extensions |= routine.extensions
        self.exact_indices |= dict.fromkeys(routine.exact_indices)
        self._has_barriers |= routine.has_barriers

        def relocated(text: Text) -> Text:
            return tuple(piece if isinstance(piece, str) else moved[piece] for piece in text)

        function = self._refer(OwnFunction(name))
        head = self._text(
            f"fn {function}(group: i32, thread: i32) {{\n    let thread_number = u32(thread);\n"
        )
        self._functions += map(relocated, routine.functions)
        self._functions.append((*head, *relocated(routine.body), "\n}"))
        return function

    def finish(self, body: str) -> Routine:
        # A player may launch more workgroups than were asked for.
        text = self._text(f"    if (group >= {self.size(self.groups)}) {{ return; }}\n{body}")
        return Routine(
            target=self.target,
            threads=self.threads,
            groups=self.groups,
            when=self.when,
            functions=tuple(self._functions),
            body=text,
            symbols=tuple(self._numbers),
            features=frozenset(self.features),
            extensions=frozenset(self.extensions),
            exact_indices=tuple(self.exact_indices),
            has_barriers=self._has_barriers,
        )

    def _slot(self, place: Storage) -> int:
        return self._slots.setdefault(place, len(self._slots))

    def _refer(self, symbol: Symbol) -> str:
        return f"{_MARK}{self._numbers.setdefault(symbol, len(self._numbers))}{_MARK}"

    def _text(self, statements: str) -> Text:
        symbols = list(self._numbers)
        pieces = statements.split(_MARK)
        return tuple(symbols[int(piece)] if n % 2 else piece for n, piece in enumerate(pieces))
