"""torch's types and symbolic sizes in our terms."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.ir.sym import Size
from etwgpu.serialization import checks

_FOLDS: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": sym.floordiv,
    "CleanDiv": sym.floordiv,
    "Mod": sym.mod,
    "PythonMod": sym.mod,
    "Max": sym.max,
    "Min": sym.min,
}
_declared: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()


def dimensions(values: Iterable[Any]) -> list[Any]:
    """The dynamic dimensions and integers among `values`."""
    sizes = checks.flat(value.shape if isinstance(value, torch.Tensor) else value for value in values)
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def remember_ranges(program: ExportedProgram) -> None:
    """Note the minimum of each named Dim, which ExecuTorch's passes raise to 2 before partitioning."""
    for size in dimensions(node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")):
        env = size.node.shape_env
        expr = size.node.expr
        bounds = program.range_constraints.get(expr)
        names = {source.name for source in env.var_to_sources.get(size.node._expr, ())}
        named = not expr.is_Symbol or not names.isdisjoint(env.source_name_to_debug_name)
        if bounds is not None and len(expr.free_symbols) == 1 and (named or bounds.lower != 2):
            (root,) = expr.free_symbols
            offset = expr.subs(root, 0)
            scale = expr.coeff(root)
            if scale.is_Integer and scale > 0 and bounds.lower.is_Integer:
                least = max(math.ceil((bounds.lower - offset) / scale), 0)
                _declared.setdefault(env, {}).setdefault(root, int(least))


class Translator:
    """Converts the values of one graph, so that equal sizes become equal `Sym`s.

    `roots` are the torch symbols that may appear in expressions (by default all); a size that needs
    another one becomes a symbol of its own.
    """

    def __init__(self, narrow_f64: bool = False, roots: set[Any] | None = None) -> None:
        self.narrow_f64 = narrow_f64
        self.roots = roots
        self._sizes: dict[Any, Size] = {}

    def dtype(self, dtype: torch.dtype) -> DType:
        name = str(dtype).removeprefix("torch.")
        if name not in DType.__members__:
            raise Unsupported(f"{name} is not supported")
        narrower = {"float64": "float32", "complex128": "complex64"} if self.narrow_f64 else {}
        return DType[narrower.get(name, name)]

    def tensor(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout != torch.strided:
            raise Unsupported("sparse tensors are not supported")
        return TensorType(self.dtype(tensor.dtype), tuple(map(self.size, tensor.shape)))

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        env = size.node.shape_env
        expr = size.node.expr
        if self.roots is not None and not expr.free_symbols <= self.roots:
            return self._symbol(env, expr)
        return self._expression(env, expr)

    def argument(self, value: Any, node: Callable[[Node], Any]) -> Any:
        """An argument of a node, with `node` converting the other nodes that it reads."""
        match value:
            case Node():
                return node(value)
            case list() | tuple():
                return [self.argument(item, node) for item in value]
            case int() if not -sym.INT64_MAX - 1 <= value <= sym.INT64_MAX:
                raise Unsupported(f"{value} does not fit in 64 bits")
            case None | bool() | int() | float() | str():
                return value
            case torch.dtype():
                return self.dtype(value)
            case torch.layout() | torch.device() | torch.memory_format():
                return None
            case torch.Tensor():
                return self.tensor(value)
            case torch.SymInt():
                return self.size(value)
            case torch.SymFloat():
                return float(cast(float, value.node.hint or 1))
            case torch.SymBool():
                return value.node.hint is None or bool(value.node.hint)
        raise Unsupported(f"an argument of type {type(value).__name__} is not supported")

    def _expression(self, env: Any, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._sizes:
            name = type(expr).__name__
            if name in _FOLDS and all(part.is_integer for part in expr.args):
                parts = [self._expression(env, part) for part in expr.args]
                self._sizes[expr] = functools.reduce(_FOLDS[name], parts)
            elif name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and 0 <= expr.args[1] <= 8:
                self._sizes[expr] = sym.product([self._expression(env, expr.args[0])] * int(expr.args[1]))
        return self._symbol(env, expr)

    def _symbol(self, env: Any, expr: Any) -> Size:
        if expr not in self._sizes:
            bounds = env.bound_sympy(expr)
            hi = min(int(bounds.upper), sym.INT64_MAX) if bounds.upper.is_Integer else sym.INT64_MAX
            if expr.is_Symbol:
                lo = int(bounds.lower) if bounds.lower.is_Integer else -sym.INT64_MAX
                # torch traces as if no size were 0 or 1, yet its exported modules accept them.
                automatic = lo == 2 and expr in env.backed_var_to_val
                lo = _declared.get(env, {}).get(expr, 1 if automatic else lo) if lo <= 2 else lo
            else:
                lo = self._least(env, expr, bounds)
            hint = expr.xreplace(env.backed_var_to_val)
            self._sizes[expr] = sym.symbol(
                f"s{len(self._sizes)}", lo, hi, int(hint) if hint.is_Integer else None
            )
        return self._sizes[expr]

    def _least(self, env: Any, expr: Any, bounds: Any) -> int:
        """A lower bound that also holds below 2, where torch's own analysis does not look."""
        ranges = {root: env.var_to_range.get(root, ValueRanges.unknown_int()) for root in expr.free_symbols}
        for root, old in ranges.items():
            if root.is_integer and old.lower == 2:
                ranges[root] = ValueRanges(sympy.Integer(sym.low(Translator()._symbol(env, root))), old.upper)
        lower = bound_sympy(expr, ranges).lower
        return int(lower) if lower.is_Integer else 0 if bounds.lower >= 0 else -sym.INT64_MAX


def plain_symbols(values: Iterable[Any]) -> set[Any]:
    """The torch symbols that are, on their own, a dimension or the value of one of `values`."""
    return {size.node.expr for size in dimensions(values) if size.node.expr.is_Symbol}
