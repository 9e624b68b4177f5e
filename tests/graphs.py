"""Builds graphs by hand, and plans or runs them. It needs no torch."""

import itertools
from dataclasses import replace

import numpy as np

from etwgpu import planner
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.plan.plan import Dispatch, Options
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore

# A large GPU.
GPU = Target(1 << 30, 16, 48 << 10, f16=True, packed_dot=True, subgroup=32).measured(
    cores=132, flops_per_byte=16
)
F32, I64 = DType.float32, DType.int64
MIB = 1 << 20


class Sketch:
    """Calling it adds a node. `add.Tensor` and `relu` are ATen's; `operator` adds size arithmetic."""

    def __init__(self):
        self.graph = Graph()
        self.data = {}
        self._ids = itertools.count()

    def input(self, *shape, dtype=F32):
        return self._input(TensorType(dtype, shape))

    def integer(self, lo=-sym.INT64_MAX - 1, hi=None):
        return self._input(sym.symbol(f"k{len(self.graph.inputs)}", lo, hi, 7))

    def weight(self, *shape, dtype=F32):
        """One that only has a type, which is enough for planning."""
        number = next(self._ids)
        self.graph.constants.append(WeightSpec(number, f"w{number}", TensorType(dtype, shape)))
        return Ref(number)

    def constant(self, array):
        weight = self.weight(*array.shape, dtype=DType[array.dtype.name])
        self.data[f"w{weight.id}"] = memoryview(array.tobytes())
        return weight

    def state(self, *shape, dtype=F32, initial=None):
        number, key = next(self._ids), ""
        if initial is not None:
            key, shape, dtype = f"s{number}", initial.shape, DType[initial.dtype.name]
            self.data[key] = memoryview(initial.tobytes())
        self.graph.states.append(StateSpec(number, f"state{number}", key, TensorType(dtype, shape)))
        return Ref(number)

    def update(self, state, value):
        self.graph.states = [replace(s, update=value) if s.id == state.id else s for s in self.graph.states]

    def __call__(self, op, /, *args, **kwargs):
        name = op if op.count(".") == 2 else f"aten.{op}" if "." in op else f"aten.{op}.default"
        return self.operator(name, *args, **kwargs)

    def operator(self, name, /, *args, **kwargs):
        self.graph.nodes.append(Node(name, args, kwargs, (number := next(self._ids),)))
        return Ref(number)

    def plan(self, *outputs, target=GPU, **options):
        self.graph.outputs = list(outputs)
        return planner.plan(self.graph, self.data.__getitem__, target, Options(**options))

    def load(self, *outputs, **options):
        """A function of the inputs that gives the list of results."""
        self.graph.outputs = list(outputs)
        runner = GraphRunner(self.graph, WeightStore(get_device(), self.data.__getitem__), Options(**options))
        return lambda *inputs: runner.run([x if isinstance(x, int) else np.asarray(x) for x in inputs])

    def _input(self, kind):
        number = next(self._ids)
        self.graph.inputs.append(InputSpec(number, f"x{number}", kind))
        return Ref(number)


def live(plan):
    """The dispatches that run at the typical sizes."""
    return [step for step in plan.steps if isinstance(step, Dispatch) and sym.typical(step.groups) > 0]


def flops(plan):
    return sum(sym.typical(step.flops) for step in live(plan))


def memory(plan, kinds=("scratch", "input", "output", "derived")):
    """The bytes that a plan needs besides its weights and states, at the typical sizes."""
    return sum(sym.typical(buffer.nbytes) for buffer in plan.buffers if buffer.kind in kinds)
