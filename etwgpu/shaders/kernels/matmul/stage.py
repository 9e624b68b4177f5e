"""How an operand reaches workgroup memory, a step at a time, and how it lies there."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from etwgpu.shaders.kernels.matmul.loaders import Loader
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.function import Code


@dataclass(frozen=True)
class Fragment:
    """A quad of some rows, in registers. Each four `vectors` are a block of four rows by four words."""

    vectors: Sequence[str]
    # Whether a vector is the four words of a row, rather than one word of the four rows.
    k_major: bool

    def word(self, row: int, k: int) -> str:
        if self.k_major:
            return f"{self.vectors[row]}[{k}]"
        return f"{self.vectors[row // 4 * 4 + k]}[{row % 4}]"


class Stage(ABC):
    """A thread copies one vector for each of its slots. `line` and `term` tell the loader which, and
    `next` holds it from `prefetch` until `commit`."""

    def __init__(self, code: Code, loader: Loader, slots: int) -> None:
        self.code = code
        self.loader = loader
        self._slots = [f"{loader.name}{n}" for n in range(slots)]
        for slot in self._slots:
            code.line(f"var next_{slot}: {loader.held_type};")

    def prefetch(self, step: str) -> None:
        """Starts the loads of a step."""
        for slot in self._slots:
            self.code.line(f"next_{slot} = {self.loader.load(f'line_{slot}', step, f'term_{slot}')};")

    @abstractmethod
    def commit(self, step: str) -> None:
        """Stores what was prefetched for that step."""

    def _unpacked(self, step: str) -> list[str]:
        """Names each slot's words."""
        calls = (self.loader.unpack(f"line_{s}", step, f"term_{s}", f"next_{s}") for s in self._slots)
        return [self.code.snapshot(call) for call in calls]

    def _let(self, what: str, slot: str, value: str) -> None:
        self.code.line(f"let {what}_{slot} = {value};")


class BlockStage(Stage):
    """The `side` rows of an operand from `first_a` or `first_b` on, in `array` from vector `base` on.

    It holds blocks of four rows by four words, as four vectors that lie as in memory, unless the tile
    transposes them. Vector `v` of a block is at `base + quad * pitch + v * plane + block`. Rows past the
    edge repeat the last one, and their results are dropped. `home` is a slot's place in the array.
    """

    def __init__(self, code: Code, tile: Tile, loader: Loader, side: int, array: str, base: int) -> None:
        self.tile = tile
        self.side = side
        self.array = array
        self.base = base
        self.pitch = tile.pitch(side)
        self.plane = side // 4 + 1
        self.transposes = loader.k_major and tile.transposed_stage
        self._count = side * tile.quads
        super().__init__(code, loader, -(-self._count // tile.threads))
        for n, slot in enumerate(self._slots):
            if self.transposes:
                self._locate_transposed(n, slot)
            elif loader.k_major:
                self._locate_k_major(n, slot)
            else:
                self._locate_row_major(n, slot)

    @property
    def end(self) -> int:
        return self.base + self.pitch * self.tile.quads

    def commit(self, step: str) -> None:
        vectors = self._unpacked(step)
        for n, (slot, vector) in enumerate(zip(self._slots, vectors, strict=True)):
            if self.transposes:
                block = vectors[n // 4 * 4 :][:4]
                vector = f"vec4u({', '.join(f'{row}[{n % 4}]' for row in block)})"
            store = f"{self.array}[home_{slot}] = {vector};"
            left = self._count - n * self.tile.threads
            self.code.line(store if left >= self.tile.threads else f"if (thread < {left}) {{ {store} }}")

    def read(self, quad: str, first_block: str, blocks: int, vector_type: str) -> Fragment:
        """A quad of `blocks` blocks, which lie evenly spread over the stage."""
        name = self.loader.name
        gap = self.side // 4 // blocks
        self.code.line(f"let from_{name} = {self.base} + ({quad}) * {self.pitch} + {first_block};")
        vectors = [f"{name}{n}" for n in range(4 * blocks)]
        for n, vector in enumerate(vectors):
            at = f"from_{name} + {n % 4 * self.plane + n // 4 * gap}"
            self.code.line(f"let {vector} = bitcast<{vector_type}>({self.array}[{at}]);")
        return Fragment(vectors, self.loader.k_major and not self.transposes)

    def _locate_transposed(self, n: int, slot: str) -> None:
        """Neighbouring threads take the quads of one block, and four slots in a row its four rows."""
        quads = self.tile.quads
        self._let("term", slot, f"i32(thread_number % {quads}u)")
        self._let("block", slot, f"i32(thread_number / {quads}u) + {n // 4 * self.tile.threads // quads}")
        self._let_row(slot, f"block_{slot} * 4 + {n % 4}")
        self._let(
            "home", slot, f"{self.base + n % 4 * self.plane} + term_{slot} * {self.pitch} + block_{slot}"
        )

    def _locate_k_major(self, n: int, slot: str) -> None:
        """Neighbouring threads take the quads of one row."""
        quads = self.tile.quads
        self._let_slot(n, slot)
        self._let("term", slot, f"i32((thread_number + {n * self.tile.threads % quads}u) % {quads}u)")
        self._let_row(slot, f"i32(slot_{slot} / {quads}u)")
        in_quad = f"i32(slot_{slot} / {quads}u % 4u * {self.plane}u + slot_{slot} / {4 * quads}u)"
        self._let("home", slot, f"{self.base} + term_{slot} * {self.pitch} + {in_quad}")

    def _locate_row_major(self, n: int, slot: str) -> None:
        """Neighbouring threads take one word of neighbouring blocks."""
        blocks = self.side // 4
        block = f"i32(slot_{slot} % {blocks}u)"
        last = self.code.module.size((self.loader.rows - 1) // 4)
        self._let_slot(n, slot)
        self._let("term", slot, f"i32(slot_{slot} / {blocks}u)")
        self._let("line", slot, f"min(first_{self.loader.name} / 4 + {block}, {last})")
        in_quad = f"term_{slot} % 4 * {self.plane} + {block}"
        self._let("home", slot, f"{self.base} + term_{slot} / 4 * {self.pitch} + {in_quad}")

    def _let_slot(self, n: int, slot: str) -> None:
        self._let("slot", slot, f"(thread_number + {n * self.tile.threads}u) % {self._count}u")

    def _let_row(self, slot: str, row: str) -> None:
        last = self.code.module.size(self.loader.rows - 1)
        self._let("line", slot, f"min(first_{self.loader.name} + {row}, {last})")
