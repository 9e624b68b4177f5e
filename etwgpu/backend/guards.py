"""What a model's Python code assumed of its dynamic sizes while it was traced.

`if n % 2:` or `int(n * 0.7)` leaves no trace in the graph, which is right only for some sizes of a range.
"""

import functools
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from etwgpu.backend.from_sympy import dimensions

_LIBRARIES = re.compile(r"[/\\](torch|torchao|executorch|etwgpu[/\\](backend|partitioner))[/\\]|^<")
# By sympy's name, the op of our graphs that joins its arguments.
_OPERATORS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "sym_max",
    "Min": "sym_min",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "And": "and_",
    "Or": "or_",
}
_FUNCTIONS = {
    "Not": "sym_not",
    "ToFloat": "sym_float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "_sym_sqrt",
}


class Guard(NamedTuple):
    """`condition` is a sympy expression, and `line` the model's code that asked about it."""

    condition: Any
    line: str


def shape_env(program: ExportedProgram) -> Any:
    """torch's record of the program's dynamic sizes, if it has any."""
    sizes = dimensions(node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return sizes[0].node.shape_env if sizes else None


def guards(program: ExportedProgram) -> list[Guard]:
    """The model's own guards, but for those that the ranges of the sizes imply."""
    env = shape_env(program)
    found = []
    for guard in _own_guards(program):
        condition = guard.condition.xreplace(env.replacements)
        if condition.free_symbols and not _is_implied(condition, env.var_to_range):
            found.append(Guard(condition, guard.line))
    return found


def makes_numbers(program: ExportedProgram) -> bool:
    """Whether the model's code took a dynamic size for a plain number, as `int` and `math.sqrt` do."""
    fixes = any(
        isinstance(guard.condition, sympy.Eq)
        and guard.condition.lhs.is_Symbol
        and guard.condition.rhs.is_Integer
        for guard in _own_guards(program)
    )
    return fixes or any("TruncToInt" in str(guard.condition) for guard in guards(program))


def _own_guards(program: ExportedProgram) -> Iterator[Guard]:
    env = shape_env(program)
    for guard in env.guards if env else ():
        frame = guard.sloc.framework_loc
        if hasattr(frame, "filename") and not _LIBRARIES.search(frame.filename):
            code = linecache.getline(frame.filename, frame.lineno).strip()
            yield Guard(guard.expr, f"{PureWindowsPath(frame.filename).name}:{frame.lineno}: {code}")


def _is_implied(condition: Any, ranges: Mapping[Any, Any]) -> bool:
    """Like torch, this takes what holds from a size of 2 on to hold for 0 and 1."""
    above_one = {
        symbol: ValueRanges(2, known.upper) if 0 <= known.lower < 2 <= known.upper else known
        for symbol, known in ranges.items()
        if symbol in condition.free_symbols
    }
    return bool(bound_sympy(condition, above_one).lower == sympy.true)


def is_computable(expr: Any, symbols: Iterable[Any]) -> bool:
    if expr.is_Atom:
        return bool(expr.is_Number) or expr in symbols
    known = type(expr).__name__ in _OPERATORS | _FUNCTIONS
    return known and all(is_computable(part, symbols) for part in expr.args)


def compute(expr: Any, symbol: Callable[[Any], Any], call: Callable[..., Any]) -> Any:
    """The value of `expr`, where `symbol` gives that of each symbol and `call` adds a node."""
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if expr.is_Symbol:
        return symbol(expr)
    name = type(expr).__name__
    parts = [compute(part, symbol, call) for part in expr.args]
    if name in _FUNCTIONS:
        return call(_FUNCTIONS[name], *parts)
    return functools.reduce(functools.partial(call, _OPERATORS[name]), parts)
