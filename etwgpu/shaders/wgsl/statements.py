"""The lines of a WGSL function, and the scopes of its names."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.shaders.wgsl.module import Module

# Compilers refuse blocks that are nested much deeper, and some give wrong results before they do.
MAX_DEPTH = 60


class Statements:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._lines: list[str] = []
        # The WGSL for each text, size and expression that the open blocks have computed.
        self._names: dict[Hashable, str] = {}
        self._depth = 0
        self._loop_indices: set[sym.Atom] = set()

    def text(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append("    " * (self._depth + 1) + text)

    def barrier(self) -> None:
        self.line(self.module.barrier())

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        if self._depth == MAX_DEPTH:
            raise Unsupported(
                f"a kernel would nest more than {MAX_DEPTH} conditions; load the program with fuse=False"
            )
        self.line(f"{header} {{" if header else "{")
        outer = len(self._names)
        self._depth += 1
        yield
        # What the block named ends with it.
        while len(self._names) > outer:
            self._names.popitem()
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, name: str, start: str, stop: str, stride: int = 1) -> Iterator[None]:
        advance = f"{name}++" if stride == 1 else f"{name} += {stride}"
        with self.block(f"for (var {name} = {start}; {name} < {stop}; {advance})"):
            yield

    def loop_index(self, name: str, extent: Size) -> Size:
        """An index that a loop advances, here or in the caller.

        Its terms come last in each sum, so that drivers lift the others out of the loop.
        """
        index = sym.index(name, extent)
        self._loop_indices |= sym.indices(index)
        return index

    def let(self, text: str) -> str:
        """A name for the value of `text`, which is computed once in a scope."""
        if text not in self._names:
            self._names[text] = self.snapshot(text)
        return self._names[text]

    def snapshot(self, text: str) -> str:
        """A name for the value that `text` has now, though it may change."""
        name = next(self.module.names)
        self.line(f"let {name} = {text};")
        return name

    def define(self, name: str, extent: Size, text: str) -> Size:
        """An index whose value `text` lies in `range(extent)`."""
        self.line(f"let {name} = {text};")
        return sym.index(name, extent)
