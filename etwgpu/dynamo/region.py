"""Runs one region of a compiled graph on the GPU.

Dynamo passes the weights as arguments, and uses one graph for all modules of a class. So a region has a
loaded graph for each set of weights that it meets, for as long as those live.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etwgpu.dynamo.notices import say_once
from etwgpu.dynamo.options import Options
from etwgpu.dynamo.to_graph import to_graph
from etwgpu.dynamo.watch import Watch
from etwgpu.errors import Unsupported
from etwgpu.ir.graph import Graph, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.runtime.gpu.device import Device, get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.methods.arguments import from_torch
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.player.weights import WeightStore

# Buffers that changed after each of this many calls in a row become ordinary inputs.
RESTLESS_CALLS = 2


class Region:
    """`fixed` has the positions of the arguments that are weights."""

    def __init__(self, module: GraphModule, fixed: Sequence[int], options: Options) -> None:
        self._module = module
        self._options = options
        self._fixed = list(fixed)
        self._loaded: dict[tuple[int, ...], _Loaded] = {}
        self._short_lived = 0
        self._is_refused = False
        self._loading = threading.Lock()

    def as_function(self) -> Callable[..., Sequence[Any]]:
        def region(*args: Any) -> Sequence[Any]:
            if not self._is_refused:
                try:
                    return self._run(args)
                except Unsupported as reason:
                    say_once(f"a part of the model runs in eager: {reason}.")
                    self._is_refused = True
            results: Sequence[Any] = self._module(*args)
            return results

        return region

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        weights = [args[position] for position in self._fixed]
        key = tuple(map(id, weights))
        if loaded := self._loaded.get(key):
            # The weights are checked while the GPU works.
            call = loaded.start(args)
            if loaded.watch.is_unchanged(weights):
                return loaded.results(call)
            self._retire(key)
        with self._loading:
            if self._short_lived >= RESTLESS_CALLS:
                self._fixed = [i for i in self._fixed if isinstance(args[i], torch.nn.Parameter)]
            key = tuple(id(args[position]) for position in self._fixed)
            if not (loaded := self._loaded.get(key)):
                retire = functools.partial(self._retire, key)
                loaded = _Loaded(self._module, args, self._fixed, self._options, retire)
                self._loaded[key] = loaded
        return loaded.results(loaded.start(args))

    def _retire(self, key: tuple[int, ...], *_: object) -> None:
        if loaded := self._loaded.pop(key, None):
            self._short_lived = self._short_lived + 1 if loaded.calls == 1 else 0


class _Loaded:
    """A region with one set of weights. It calls `retire` when one of those is freed."""

    def __init__(
        self,
        module: GraphModule,
        args: Sequence[Any],
        fixed: Sequence[int],
        options: Options,
        retire: Callable[..., None],
    ) -> None:
        weights = {position: args[position] for position in fixed}
        self.calls = 0
        self.watch = Watch(list(weights.values()))
        self._references = [weakref.ref(weight, retire) for weight in weights.values()]
        graph, data = to_graph(module, weights, options)
        given = [position for position in range(len(args)) if position not in weights]
        self._inputs = [(position, spec.type) for position, spec in zip(given, graph.inputs, strict=True)]
        self._outputs = [_Output(node) for node in module.graph.output_node().all_input_nodes]
        store = _all_weights(get_device(options.device)).sibling(data.__getitem__)
        self._runner = GraphRunner(_in_memory_order(graph, self._outputs), store)
        self._runner.prepare()

    def start(self, args: Sequence[Any]) -> Pending:
        return self._runner.start([_argument(args[position], kind) for position, kind in self._inputs])

    def results(self, call: Pending) -> list[Any]:
        self.calls += 1
        return [output.of(result) for output, result in zip(self._outputs, call.result(), strict=True)]


class _Output:
    """A result in the form that eager gives it, since the code after it may count on its strides."""

    def __init__(self, node: Node) -> None:
        value = node.meta["val"]
        self.dtype = value.dtype if isinstance(value, torch.Tensor) else None
        # The dimensions from the outermost in memory, unless that is their own order.
        self.order: list[int] = []
        if self.dtype and not torch._prims_common.is_contiguous_or_false(value):
            self.order = sorted(range(value.dim()), key=lambda dim: -_typical(value.stride(dim)))

    def of(self, result: Any) -> Any:
        if self.dtype is None:
            return result
        tensor = torch.from_numpy(result)
        if tensor.dtype != self.dtype:
            tensor = tensor.view(self.dtype) if self.dtype == torch.bfloat16 else tensor.to(self.dtype)
        return tensor.movedim(tuple(range(tensor.dim())), tuple(self.order)) if self.order else tensor


def _typical(stride: Any) -> int:
    """For a size that depends on data, any value above 1 gives strides their order."""
    if isinstance(stride, int):
        return stride
    known = stride.node.shape_env.backed_var_to_val
    expr = stride.node.expr
    return int(expr.xreplace({symbol: known.get(symbol, 2) for symbol in expr.free_symbols}))


def _in_memory_order(graph: Graph, outputs: Sequence[_Output]) -> Graph:
    writer = NodeWriter(graph)
    results = [
        writer.add("aten.permute_copy.default", result, list(output.order)) if output.order else result
        for result, output in zip(graph.outputs, outputs, strict=True)
    ]
    return replace(graph, nodes=graph.nodes + writer.nodes, outputs=results)


def _argument(value: Any, kind: Any) -> Any:
    if not isinstance(kind, TensorType):
        return value
    # With `narrow_f64`, the graph takes fewer bits than the tensor has.
    return from_torch(value).astype(kind.dtype.numpy, copy=False)


@functools.cache
def _all_weights(device: Device) -> WeightStore:
    """Equal weights are on the GPU once, whichever graphs use them."""
    no_data: dict[str, memoryview] = {}
    return WeightStore(device, no_data.__getitem__)
