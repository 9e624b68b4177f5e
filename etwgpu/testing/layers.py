"""The error of every op: the program's graphs run with each value kept, beside the eager graph."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etwgpu.backend.aliases import with_own_buffers
from etwgpu.backend.nodes import op_name, origin
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Ref
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.methods import arguments
from etwgpu.runtime.methods.method import Method
from etwgpu.testing.comparison import Layer, as_value
from etwgpu.testing.tolerance import Tolerance, relative_error


def errors(exported: ExportedProgram, method: Method, calls: list[Any], tolerance: Tolerance) -> list[Layer]:
    """For the last of `calls`. The others only bring the state of both sides to where it was."""
    module = with_own_buffers(exported)
    *earlier, last = calls
    for call in earlier:
        method.run(*cloned(call))
        args, kwargs = cloned(call)
        module(*args, **kwargs)
    walk = _Walk(module, _kept(method, last), tolerance)
    args, kwargs = cloned(last)
    names = exported.call_spec.in_spec.child(1).context
    walk.run(*pytree.tree_leaves((args, [kwargs[name] for name in names])), enable_io_processing=False)
    return walk.layers


def cloned(call: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), call)


def _kept(method: Method, call: Any) -> dict[Any, list[Any]]:
    """The tensors of a call by module, source line and shape, which outlast ExecuTorch's decompositions."""
    found = defaultdict(list)

    def probe(executable: GraphRunner, inputs: list[Any]) -> None:
        graph = executable.graph
        values = [(node, value) for node in graph.nodes for value in node.results if value is not None]
        states = [replace(state, update=None) for state in graph.states]
        everything = replace(graph, states=states, outputs=[Ref(value) for _, value in values])
        twin = GraphRunner(everything, executable.store, executable.options, executable.target)
        try:
            results = twin.run(inputs)
        finally:
            twin.close()
        for (node, _), result in zip(values, results):
            if isinstance(result, np.ndarray):
                wide = arguments.to_numpy(result, DType.bfloat16) if result.dtype == np.uint16 else result
                found[node.module, node.source, result.shape].append(wide)

    method.observe(probe, *cloned(call))
    return found


class _Walk(torch.fx.Interpreter):
    """One line may make several tensors of one shape, so each eager value takes the closest."""

    def __init__(
        self, module: torch.fx.GraphModule, kept: dict[Any, list[Any]], tolerance: Tolerance
    ) -> None:
        super().__init__(module)
        self.kept = kept
        self.tolerance = tolerance
        self.layers: list[Layer] = []

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        if n.op == "call_function" and tensors and "getitem" not in n.name and "empty" not in n.name:
            value = as_value(tensors[0])
            place = origin(n)
            kind = value.data.dtype.kind
            rivals = [x for x in self.kept.get((*place, value.data.shape), ()) if x.dtype.kind == kind]
            if rivals:
                error = min(relative_error(rival, value.data) for rival in rivals)
                limit = self.tolerance.error_limit(value.dtype)
                self.layers.append(Layer(op_name(n.target), *place, error, limit))
        return result
