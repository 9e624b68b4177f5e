"""Keeps the dimensions that a user declared dynamic from being fixed by tracing, or says that they were."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from etwgpu.backend import workarounds
from etwgpu.backend.from_sympy import dimensions
from etwgpu.backend.guards import guards, makes_numbers, shape_env
from etwgpu.backend.nodes import calls, op_name
from etwgpu.errors import ExportError


class Declared(NamedTuple):
    """Dimension `dim` of the flattened argument at `position`, or with None that integer itself.

    `size` is its value in the example.
    """

    name: str
    position: int
    dim: int | None
    size: int

    def __str__(self) -> str:
        which = self.name if self.dim is None else f"dimension {self.dim} of {self.name}"
        return f"{which} at {self.size}"

    def is_dynamic_in(self, arguments: list[Any]) -> bool:
        value = arguments[self.position]
        return _is_dynamic(value if self.dim is None else value.shape[self.dim])


def declared(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Declared]:
    if not dynamic_shapes or isinstance(dynamic_shapes, AdditionalInputs):
        return []
    leaves, tree = pytree.tree_flatten((args, kwargs))
    found = []

    def visit(path: Any, position: int, dims: Any) -> None:
        name = ".".join(str(key).strip(".[]'") for key in path)
        value = leaves[position]
        if isinstance(value, int) and _varies(dims):
            found.append(Declared(name, position, None, value))
        if isinstance(value, torch.Tensor) and dims is not None:
            for dim, how in dims.items() if isinstance(dims, dict) else enumerate(dims):
                if _varies(how):
                    found.append(Declared(name, position, dim, value.shape[dim]))

    # torch.export says what is wrong with arguments or shapes that do not fit.
    with contextlib.suppress(Exception):
        if isinstance(dynamic_shapes, ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        by_position, by_keyword = pytree.tree_unflatten(range(len(leaves)), tree)
        named = _combine_args(module, by_position, by_keyword)
        if not isinstance(dynamic_shapes, dict):
            dynamic_shapes = dict(zip(named, dynamic_shapes, strict=True))
        # What a model takes through `**kwargs` may be listed under that name, or under its own.
        positions = {name: (by_keyword | named)[name] for name in dynamic_shapes}
        _tree_map_with_path(visit, positions, dynamic_shapes, tree_name="inputs")
    return found


def _varies(how: Any) -> bool:
    return not isinstance(how, int | None) and getattr(how, "type", None) != Dim.STATIC.type


def trace_through_floats(trace: Callable[[bool], ExportedProgram], strict: bool) -> ExportedProgram:
    """`trace(strict)`, unless only strict tracing follows an `int(n * 0.7)` or a `math.sqrt(n)`."""
    if strict:
        return trace(True)
    try:
        program = trace(False)
    except ExportError as error:
        if "Constraints violated" in str(error):
            with contextlib.suppress(ExportError):
                return trace(True)
        raise
    if makes_numbers(program):
        with contextlib.suppress(ExportError):
            other = trace(True)
            if _freedom(other) > _freedom(program):
                return other
    return program


def _freedom(program: ExportedProgram) -> tuple[int, int]:
    """More for more dynamic sizes, and then for fewer conditions on them."""
    sizes = dimensions(node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return sum(map(_is_dynamic, sizes)), -len(guards(program))


def trace_keeping(trace: Callable[[], ExportedProgram], dims: list[Declared]) -> ExportedProgram:
    """The result of `trace`, with as many of `dims` dynamic as can be."""
    general = None
    if any(dim.size == 1 and dim.dim is not None for dim in dims):
        with contextlib.suppress(ExportError), workarounds.sizes_of_one_dynamic():
            general = trace()
        if general is not None and not _holds_above_one(general):
            general = None
    try:
        program = trace()
    except ExportError:
        if general is None:
            raise
        program = general
    # Where the model depends on a size being 1, as `squeeze()` does, only the usual trace is right.
    if general is not None and _example_shapes(general) == _example_shapes(program):
        program = general

    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    values = [node.meta["val"] for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    fixed = [dim for dim in dims if not dim.is_dynamic_in(values)]
    if fixed:
        which = ", ".join(map(str, fixed))
        why = "the model takes no other size, or its code depends on that one"
        if any(dim.size < 2 for dim in fixed):
            why += ". An example with a size of 2 or more may keep it dynamic"
        warnings.warn(f"Tracing fixed {which}, though it was declared dynamic: {why}.", stacklevel=5)
    return program


def has_dynamic_one(program: ExportedProgram) -> bool:
    """Whether it was traced under `workarounds.sizes_of_one_dynamic`."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = dimensions(value for value in values if isinstance(value, torch.Tensor))
    return any(_is_dynamic(size) and size.node.hint == 1 for size in sizes)


def _holds_above_one(program: ExportedProgram) -> bool:
    """In this way of tracing, a guard that a size is 1 leaves it dynamic."""
    env = shape_env(program)
    if env is None:
        return False
    sizes = {symbol: 2 if value == 1 else value for symbol, value in env.backed_var_to_val.items()}
    return all(
        guard.expr.xreplace(env.replacements).xreplace(sizes) not in (False, sympy.false)
        for guard in env.guards
    )


def _is_dynamic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _example_shapes(program: ExportedProgram) -> list[list[int | None]]:
    squeezes = [
        node for node in calls(program.graph_module) if op_name(node.target).startswith("aten.squeeze")
    ]
    results = [node.meta.get("val") for node in [*squeezes, *program.graph.output_node().all_input_nodes]]
    return [
        [size.node.hint if isinstance(size, torch.SymInt) else size for size in result.shape]
        for result in results
        if isinstance(result, torch.Tensor)
    ]
