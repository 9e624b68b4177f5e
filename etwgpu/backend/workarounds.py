"""Every patch of torch and ExecuTorch, with the releases that need it.

A patch holds only inside `patched()`. Mends of the exported graph are the partitioner's.
"""

import contextlib
import functools
import importlib.metadata
import logging
import pkgutil
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from executorch.exir import EdgeCompileConfig
from executorch.exir.dim_order_utils import get_memory_format
from executorch.exir.pass_base import ProxyValue
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

from etwgpu.backend import whole_ops
from etwgpu.backend.nodes import graphs

# What ExecuTorch's memory plan is told of a size that has no upper bound. Our runtime never reads that plan.
ASSUMED_BOUND = 16
# How the name begins of the `copy_` that tracing adds for `self.buffer = value`.
ASSIGNMENT = "copy__default"


@dataclass(frozen=True)
class Patch:
    """Replaces `owner.name` by `wrap` of it, in releases of `package` from `first` to `last`."""

    package: str
    first: tuple[int, int]
    last: tuple[int, int]
    owner: str
    name: str
    wrap: Callable[[Any], Any]

    @property
    def needed(self) -> bool:
        return self.first <= _release(self.package) <= self.last


@functools.cache
def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(package))[:2]))


def _squeezing_lstm_states(one_layer: Any) -> Any:
    """An LSTM is decomposed so that its last states have a dimension too many."""

    def layer(inp: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        out, states = one_layer(inp, hidden, *args, **kwargs)
        return out, tuple(s.squeeze(0) if s.dim() > hidden[0].dim() else s for s in states)

    return layer


def _with_sample_sizes(dim_order_from_stride: Any) -> Any:
    """Strides cannot be sorted if a size in them depends on data. Any size above 1 gives their order."""

    def sample(stride: int | torch.SymInt) -> int:
        if isinstance(stride, int):
            return stride
        expr = stride.node.expr
        return max(int(expr.xreplace(dict.fromkeys(expr.free_symbols, ASSUMED_BOUND))), 1)

    def dim_order(strides: Any) -> Any:
        return dim_order_from_stride(
            tuple(map(sample, strides)) if free_unbacked_symbols(strides) else strides
        )

    return dim_order


def _copying_to_plain_layouts(call_operator: Any) -> Any:
    """A copy cannot keep a layout that has no name, like that of `nonzero` or of an inverse."""

    def call(self: Any, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
        if op in DimOrderOpsMap and keeps_layout and isinstance(args[0], ProxyValue):
            try:
                get_memory_format(list(args[0].to_tensor().dim_order()))
            except AssertionError:
                kwargs = {**kwargs, "memory_format": torch.contiguous_format}
        return call_operator(self, op, args, kwargs, meta)

    return call


def _allowing_assignments(verify: Any) -> Any:
    """The node for `self.buffer = x` takes its module from `x`, which has none if it is an input."""

    def verify_modules(module: GraphModule) -> None:
        for node in module.graph.nodes:
            if node.name.startswith(ASSIGNMENT):
                node.meta = {"nn_module_stack": {}, **node.meta}
        verify(module)

    return verify_modules


def _silent_logger(logger: logging.Logger) -> logging.Logger:
    """It says that a size of 1 was fixed, of a trace that may not be the one we keep."""
    return logging.Logger(logger.name, logging.ERROR)


def _from_zero(new_size: Any) -> Any:
    """torchvision's `nms` takes this function's default, which asserts that two boxes or more are kept."""
    return functools.partialmethod(new_size, min=0)


_PATCHES = (
    Patch(
        "torch",
        (2, 11),
        (2, 15),
        "torch._library.fake_impl.FakeImplCtx",
        "create_unbacked_symint",
        _from_zero,
    ),
    Patch("torch", (2, 11), (2, 15), "torch._export.non_strict_utils", "log", _silent_logger),
    Patch("torch", (2, 11), (2, 15), "torch.export._trace", "_verify_nn_module_stack", _allowing_assignments),
    Patch(
        "torch", (2, 11), (2, 13), "torch._decomp.decompositions", "one_layer_lstm", _squeezing_lstm_states
    ),
    *(
        Patch("torch", (2, 11), (2, 15), "torch._VF", name, functools.partial(whole_ops.recurrent, name))
        for name in whole_ops.RECURRENT
    ),
    Patch("torch", (2, 11), (2, 15), "torchvision.ops:batched_nms", "__code__", whole_ops.batched_nms_code),
    # Each table of decompositions searches all ops again, which triples a small export's time.
    Patch("torch", (2, 11), (2, 15), "torch._export.utils", "_materialize_cpp_cia_ops", functools.cache),
    Patch("torch", (2, 11), (2, 15), "torch._export.utils", "_is_preservable_cia_op", functools.cache),
    Patch(
        "executorch", (1, 5), (1, 6), "executorch.exir.tensor", "dim_order_from_stride", _with_sample_sizes
    ),
    Patch(
        "executorch",
        (1, 5),
        (1, 6),
        "executorch.exir.passes.memory_format_ops_pass.MemoryFormatOpsPass",
        "call_operator",
        _copying_to_plain_layouts,
    ),
)
# Patches are global, and torch's tracing is not safe between threads in any case.
_lock = threading.RLock()


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with _lock, contextlib.ExitStack() as undo:
        for patch in _PATCHES:
            if patch.owner.startswith("torchvision") and "torchvision" not in sys.modules:
                continue
            owner = pkgutil.resolve_name(patch.owner)
            if patch.needed and hasattr(owner, patch.name):
                original = getattr(owner, patch.name)
                setattr(owner, patch.name, patch.wrap(original))
                undo.callback(setattr, owner, patch.name, original)
        yield


def stop_verifying(program: ExportedProgram) -> None:
    """For an edge program that has passed ExecuTorch's verifier, but would not pass it unharmed again."""
    config = EdgeCompileConfig(_check_ir_validity=False)
    program._verifiers = [EXIREdgeDialectVerifier(config, class_only=True)]


def free_size(program: ExportedProgram, size: Any) -> None:
    """Takes back the guard by which the verifier of ExecuTorch 1.5 and 1.6 fixed `size`, if it did.

    The verifier only asked for a tensor's `len`, so the graph still holds for the whole range. That range
    is known only for a named Dim.
    """
    env = size.node.shape_env
    symbol = size.node._expr
    place = env.replacements_slocs.get(symbol)
    if place is None or "arg_validator.py" not in str(place):
        return
    declared = [
        constraint.vr
        for tracked in env.tracked_fakes or ()
        if isinstance(tracked.fake, torch.Tensor)
        for dim, constraint in zip(tracked.fake.shape, tracked.symbolic_context.constraint_sizes)
        if isinstance(dim, torch.SymInt) and dim.node._expr == symbol and hasattr(constraint, "vr")
    ]
    if not declared:
        return
    fixed = sympy.Eq(symbol, env.replacements.pop(symbol))
    del env.replacements_slocs[symbol]
    env.guards[:] = [guard for guard in env.guards if guard.expr != fixed]
    for axiom, _ in env.get_implications(fixed):
        env.axioms.pop(axiom, None)
    env.var_to_range[symbol] = ValueRanges(max(declared[0].lower, 2), declared[0].upper)
    env.fake_tensor_cache.clear()
    env._update_version_counter()
    if hasattr(env, "_replacements_version_counter"):
        env._replacements_version_counter += 1
    program.range_constraints[symbol] = declared[0]
    stop_verifying(program)


def nodes_ever_in(graph: Graph) -> list[Node]:
    """In the order of their making, with those since erased. torchao 0.18 leaves no other trace of a fold."""
    return [node for node in getattr(graph._graph_namespace, "_obj_to_name", ()) if isinstance(node, Node)]


def sizes_of_one_dynamic() -> contextlib.AbstractContextManager[Any]:
    """Without this, torch fixes every dimension that has the size 1 in the example."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


class UpperBounds(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """ExecuTorch 1.5 and 1.6 refuse a size that depends on data and has no bound."""

    def call(self, graph_module: GraphModule) -> Any:
        specs = [node.meta.get("spec") for graph in graphs(graph_module) for node in graph.nodes]
        for spec in pytree.tree_leaves(specs):
            for size in getattr(spec, "shape", ()):
                if isinstance(size, torch.SymInt):
                    _bound(size)
        return super().call(graph_module)


def _bound(size: Any) -> None:
    ranges = size.node.shape_env.var_to_range
    for symbol in free_unbacked_symbols(size):
        if ranges[symbol].upper > 2**31:
            least = max(ranges[symbol].lower, 0)
            ranges[symbol] = ValueRanges(least, least + ASSUMED_BOUND)


class MemoryPlanning(MemoryPlanningPass):  # type: ignore[misc]
    """In ExecuTorch 1.5 and 1.6, the check of a finished plan fails if a method returns no tensor."""

    def run(self, module: GraphModule, *args: Any) -> Any:
        try:
            return super().run(module, *args)
        except AssertionError as error:
            if "graph_output_allocated not set" not in str(error):
                raise
            return PassResult(module, True)
