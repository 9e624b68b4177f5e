"""Sizes as a flat list of operations: how they are stored, and evaluated at every resize."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from etwgpu.serialization import sym
from etwgpu.serialization.sym import Size

# ("const", value), ("symbol", name, lo, hi, hint), or an operation and the earlier rows it reads.
Row: TypeAlias = tuple[Any, ...]

_ON_SIZES: Mapping[str, Callable[..., Size]] = {
    "add": operator.add,
    "mul": operator.mul,
    **sym.OPERATIONS,
}
_ON_INTS: Mapping[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "positive": lambda a, _: int(a > 0),
    "zero": lambda a, _: int(a == 0),
    "where": lambda condition, a, b: a if condition else b,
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
        else:
            sizes.append(_ON_SIZES[op](*[sizes[arg] for arg in args]))
    return sizes


class Evaluator:
    """Gives the value of every row. A symbol that has no value yet counts as its lower bound."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._start = [args[0] if op == "const" else 0 for op, *args in rows]
        self._symbols = [(n, *args[:2]) for n, (op, *args) in enumerate(rows) if op == "symbol"]
        # A lone operand is taken twice, since `itemgetter` gives no tuple of one.
        self._steps = [
            (n, _ON_INTS[op], operator.itemgetter(*args, *args[: len(args) == 1]))
            for n, (op, *args) in enumerate(rows)
            if op in _ON_INTS
        ]

    def __call__(self, symbols: Mapping[str, int]) -> list[int]:
        values = self._start.copy()
        for n, name, least in self._symbols:
            values[n] = symbols.get(name, least)
        for n, function, operands in self._steps:
            values[n] = function(*operands(values))
        return values
