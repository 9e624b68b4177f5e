"""How an operand lies in workgroup memory for the matrix units."""

from etwgpu.ir import sym
from etwgpu.shaders.kernels.matmul.loaders import Loader
from etwgpu.shaders.kernels.matmul.stage import Stage
from etwgpu.shaders.wgsl.matrices import Matrices, Side


class MatrixStage(Stage):
    """A step of the `side` rows from `first` on, in the memory of `matrices` from vector `base` on.

    It lies in lines as in the operand's memory, along k or along the rows. The lines are an odd number
    of vectors apart, which spreads a matrix over all banks. Rows past the loader's last repeat that one.
    """

    def __init__(self, matrices: Matrices, loader: Loader, side: int, first: str, base: int) -> None:
        self.matrices = matrices
        self.side = side
        self.base = base
        self._lines, length = (side, loader.terms) if loader.k_major else (loader.terms, side)
        self._width = length // loader.per_vector
        self.pitch = self._width | 1
        # How many lines the threads copy at once.
        self._sweep = min(matrices.code.module.threads // self._width, self._lines)
        super().__init__(matrices.code, loader, -(-self._lines // self._sweep))
        self._locate(first)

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
        name = self.loader.name
        for n, vector in enumerate(self._unpacked(step)):
            home = f"home_{name} + {n * self._sweep * self.pitch}"
            copiers = min(self._lines - n * self._sweep, self._sweep) * self._width
            if copiers == self.code.module.threads:
                self.matrices.write(home, vector)
            else:
                with self.code.block(f"if (thread < {copiers})"):
                    self.matrices.write(home, vector)

    def _locate(self, first: str) -> None:
        """Neighbouring threads take the vectors of one line."""
        code = self.code
        loader = self.loader
        name = loader.name
        line = f"thread_number / {self._width}u % {self._sweep}u"
        if self._width == 4 and self._sweep % 8 == 0 and self._lines % self._sweep == 0:
            # Eight threads store at once. Of all pairs of lines, only those four apart share no bank.
            line = code.let(line)
            line = f"({line} & ~7u) | ({line} % 2u * 4u) | ({line} / 2u % 4u)"
        code.line(f"let down_{name} = i32({line});")
        code.line(f"let along_{name} = i32(thread_number % {self._width}u);")
        code.line(f"let home_{name} = {self.base} + down_{name} * {self.pitch} + along_{name};")
        ragged = not sym.divides(self.side, loader.lines * (1 if loader.k_major else loader.per_vector))
        for n, slot in enumerate(self._slots):
            down = f"down_{name} + {n * self._sweep}"
            if (n + 1) * self._sweep > self._lines:
                down = f"min({down}, {self._lines - 1})"
            if loader.k_major:
                line, term = f"{first} + {down}", f"along_{name}"
            else:
                line, term = f"{first} / {loader.per_vector} + along_{name}", down
            self._let("line", slot, f"min({line}, {code.module.size(loader.lines - 1)})" if ragged else line)
            self._let("term", slot, term)
