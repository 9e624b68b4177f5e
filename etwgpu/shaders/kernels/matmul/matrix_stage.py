"""How an operand lies in workgroup memory for the matrix units."""

from collections.abc import Sequence

from etwgpu.ir import sym
from etwgpu.shaders.kernels.matmul.loaders import Loader
from etwgpu.shaders.kernels.matmul.stage import Stage
from etwgpu.shaders.wgsl.matrices import Matrices, Side


class MatrixStage(Stage):
    """A step of the `side` rows from `first` on, in the memory of `matrices` from vector `base` on.

    It lies in lines as in the operand's memory, along k or along the rows. The lines are an odd number
    of vectors apart, which spreads a matrix over all banks. Rows past the loader's last repeat that one.
    """

    # In how many parts a step passes through the stage.
    PARTS = 1

    def __init__(self, matrices: Matrices, loader: Loader, side: int, first: str, base: int) -> None:
        self.matrices = matrices
        self.side = side
        self.base = base
        self._first = first
        terms = loader.terms // self.PARTS
        self._lines, length = (side, terms) if loader.k_major else (terms, side)
        self._width = length // loader.per_vector
        self.pitch = self._width | 1
        # How many lines the threads copy at once.
        self._sweep = min(matrices.code.module.threads // self._width, self._lines)
        self._sweeps = -(-self._lines // self._sweep)
        super().__init__(matrices.code, loader, self.PARTS * self._sweeps)
        self._locate_thread()
        self._locate_slots()

    @property
    def end(self) -> int:
        return self.base + self._lines * self.pitch

    def offset(self, row: int, term: int) -> int:
        """The distance of a term from the first, in elements of the array."""
        line, along = (row, term) if self.loader.k_major else (term, row)
        return (line * self.pitch * 16 + along * 16 // self.loader.per_vector) // self.matrices.element_bytes

    def factor(self, side: Side, offset: str, sums_rows: bool = False) -> str:
        """Loads the matrix at `offset`. Its product sums over the terms, or with `sums_rows` the rows."""
        start = self.base * 16 // self.matrices.element_bytes
        k_major = self.loader.k_major != sums_rows
        return self.matrices.load_factor(side, f"{start} + {offset}", self.pitch, k_major)

    def commit(self, step: str) -> None:
        self._store(self._unpacked(step), f"home_{self.loader.name}")

    def _store(self, vectors: Sequence[str], home: str) -> None:
        """Takes the thread's vector of each sweep."""
        for n, vector in enumerate(vectors):
            place = f"{home} + {n * self._sweep * self.pitch}"
            copiers = min(self._lines - n * self._sweep, self._sweep) * self._width
            if copiers == self.code.module.threads:
                self.matrices.write(place, vector)
            else:
                with self.code.block(f"if (thread < {copiers})"):
                    self.matrices.write(place, vector)

    def _locate_thread(self) -> None:
        """Neighbouring threads take the vectors of one line."""
        code = self.code
        name = self.loader.name
        line = f"thread_number / {self._width}u % {self._sweep}u"
        if self._width == 4 and self._sweep % 8 == 0 and self._lines % 8 == 0:
            # Eight threads store at once. Of all pairs of lines, only those four apart share no bank.
            line = code.let(line)
            line = f"({line} & ~7u) | ({line} % 2u * 4u) | ({line} / 2u % 4u)"
        code.line(f"let down_{name} = i32({line});")
        code.line(f"let along_{name} = i32(thread_number % {self._width}u);")
        code.line(f"let home_{name} = {self.base} + down_{name} * {self.pitch} + along_{name};")

    def _locate_slots(self) -> None:
        name = self.loader.name
        for n, slot in enumerate(self._slots):
            line, term = self._source(n, f"down_{name}")
            self._let("line", slot, line)
            self._let("term", slot, term)

    def _source(self, sweep: int, down: str) -> tuple[str, str]:
        """The loader's line and term for the thread's vector in line `down` of that sweep."""
        loader = self.loader
        along = f"along_{loader.name}"
        down = f"{down} + {sweep * self._sweep}"
        if (sweep + 1) * self._sweep > self._lines:
            down = f"min({down}, {self._lines - 1})"
        if loader.k_major:
            line, term = f"{self._first} + {down}", along
        else:
            line, term = f"{self._first} / {loader.per_vector} + {along}", down
        if sym.divides(self.side, loader.lines * (1 if loader.k_major else loader.per_vector)):
            return line, term
        return f"min({line}, {self.code.module.size(loader.lines - 1)})", term


class HalvedStage(MatrixStage):
    """Holds half a step at a time, while the other half waits in registers. So a sweep has two slots.

    Along k, memory is fastest if a load takes whole lines of a step. So a pair of neighbouring lines trades
    places in the second half, and the threads of the `odd` one load their halves in the other order.
    """

    PARTS = 2

    def commit(self, step: str, half: int = 0) -> None:
        name = self.loader.name
        vectors = []
        for n in range(self._sweeps):
            held, other = (f"next_{self._slots[2 * n + order]}" for order in (half, 1 - half))
            if self.loader.k_major:
                held = f"select({held}, {other}, odd_{name} == 1)"
            line, term = self._source_of_half(n, str(half))
            vectors.append(self.code.snapshot(self.loader.unpack(line, step, term, held)))
        self._store(vectors, f"{self.base} + {self._down(str(half))} * {self.pitch} + along_{name}")

    def _locate_slots(self) -> None:
        name = self.loader.name
        halves = ("0", "1")
        if self.loader.k_major:
            self.code.line(f"let odd_{name} = i32(thread_number / {self._width}u % 2u);")
            halves = (f"odd_{name}", f"(1 - odd_{name})")
        for n, slot in enumerate(self._slots):
            line, term = self._source_of_half(n // 2, halves[n % 2])
            self._let("line", slot, line)
            self._let("term", slot, term)

    def _down(self, half: str) -> str:
        down = f"down_{self.loader.name}"
        return f"({down} ^ (4 * {half}))" if self.loader.k_major else down

    def _source_of_half(self, sweep: int, half: str) -> tuple[str, str]:
        line, term = self._source(sweep, self._down(half))
        return line, f"{term} + {half} * {self._width if self.loader.k_major else self._lines}"
