"""Sizes as a flat list of operations: how they are stored, and evaluated at every resize."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from etwgpu.ir import real, sym
from etwgpu.ir.sym import Size

# ("const", value), ("symbol", name, lo, hi, hint), or an operation and the earlier rows it reads.
# In ("real", formula, *rows), the rows are the arguments of a formula of `real`.
Row: TypeAlias = tuple[Any, ...]

_ON_SIZES: Mapping[str, Callable[..., Size]] = {
    "add": operator.add,
    "mul": operator.mul,
    **sym.OPERATIONS,
}
_PYTHON = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "floordiv": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "positive": "1 if {0} > 0 else 0",
    "zero": "0 if {0} else 1",
    "where": "{1} if {0} else {2}",
}


class SizeTable:
    """Rows in running order, in which each shared subexpression stands once."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._positions: dict[Row | Size, int] = {}

    def add(self, size: Size) -> int:
        """The row that holds `size`."""
        if size not in self._positions:
            summands = []
            for factors, scale in sym.terms(size):
                rows = [self._atom(atom) for atom in factors]
                if scale != 1 or not factors:
                    rows.append(self._row("const", int(scale)))
                summands.append(self._fold("mul", rows))
            self._positions[size] = self._fold("add", summands)
        return self._positions[size]

    def _atom(self, atom: sym.Atom) -> int:
        if atom.op == "symbol":
            return self._row("symbol", atom.name, atom.lo, atom.hi, atom.hint)
        if atom.op == "real":
            return self._row("real", atom.name, *map(self.add, atom.args))
        return self._row(atom.op, *map(self.add, atom.args))

    def _fold(self, op: str, rows: list[int]) -> int:
        result = rows[0]
        for row in rows[1:]:
            result = self._row(op, result, row)
        return result

    def _row(self, *row: Any) -> int:
        if row not in self._positions:
            self._positions[row] = len(self.rows)
            self.rows.append(row)
        return self._positions[row]


def rebuild(rows: Sequence[Row]) -> list[Size]:
    """The expression of every row."""
    sizes: list[Size] = []
    for op, *args in rows:
        if op == "const":
            sizes.append(args[0])
        elif op == "symbol":
            sizes.append(sym.symbol(*args))
        elif op == "real":
            sizes.append(sym.through_floats(args[0], *[sizes[arg] for arg in args[1:]]))
        else:
            sizes.append(_ON_SIZES[op](*[sizes[arg] for arg in args]))
    return sizes


def evaluator(rows: Sequence[Row]) -> Callable[[Mapping[str, int]], list[int]]:
    """A function that gives the value of every row. A symbol without a value counts as its lower bound.

    It is compiled, since a model has a thousand rows. Only integers get into its text, and no name.
    """
    texts: list[str] = []
    lines = ["def evaluate(symbols):"]
    for n, (op, *args) in enumerate(rows):
        texts.append(f"({args[0]:d})" if op == "const" else f"v{n}")
        if op == "symbol":
            lines.append(f"v{n} = symbols.get(rows[{n}][1], {args[1]:d})")
        elif op == "real":
            lines.append(f"v{n} = real(rows[{n}][1], [{', '.join(texts[arg] for arg in args[1:])}])")
        elif op != "const":
            lines.append(f"v{n} = " + _PYTHON[op].format(*(texts[arg] for arg in args)))
    scope: dict[str, Any] = {"rows": rows, "real": real.evaluate}
    exec("\n    ".join([*lines, f"return [{', '.join(texts)}]"]), scope)
    return cast(Callable[[Mapping[str, int]], list[int]], scope["evaluate"])
