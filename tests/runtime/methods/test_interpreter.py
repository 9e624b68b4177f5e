"""A call that raises leaves the state as it was, whichever of a method's steps fails."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import etwgpu
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType
from etwgpu.plan.plan import Options
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.methods import scalars
from etwgpu.runtime.methods.interpreter import Interpreter
from etwgpu.runtime.methods.state import ProgramState
from etwgpu.runtime.methods.steps import GpuStep, HostStep, Jump, MethodSteps
from etwgpu.runtime.player import transfers
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.serialization.pte import TensorSlot

pytestmark = pytest.mark.filterwarnings("ignore:Mutation on a buffer")


@torch.library.custom_op("etwgpu_tests::refuse_large", mutates_args=())
def refuse_large(x: torch.Tensor) -> torch.Tensor:
    if x.max() > 1000:
        raise ValueError("too large")
    return x + 1


refuse_large.register_fake(torch.empty_like)


class Journal(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(12.0).reshape(6, 2))
        self.register_buffer("rows", torch.ones(8, 2))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, tokens, positions):
        self.rows.index_add_(0, positions, self.table[tokens])
        self.calls.add_(1)
        return self.rows * self.calls


def ids(*values):
    return torch.tensor(values)


def test_a_bad_index_changes_nothing_in_calls_in_map_or_among_threads(load_on_gpu, monkeypatch):
    monkeypatch.setattr(transfers, "SEAL_SECONDS", 1e9)
    length = {0: torch.export.Dim("n", min=1, max=100)}
    program = load_on_gpu(Journal(), ids(1, 2), ids(0, 1), dynamic_shapes=[length, length])
    model = Journal()
    good, longer = (ids(1, 2), ids(3, 3)), (torch.arange(70) % 6, torch.arange(70) % 8)
    for bad in [(ids(6, 2), ids(4, 5)), (ids(1, 2), ids(4, 8))]:
        for call in [good] * 7 + [longer]:
            assert_close(program(*call), model(*call))
        with pytest.raises(etwgpu.InputError):
            program(*bad)
        results = program.map([good, bad, good])
        assert_close(next(results), model(*good))
        with pytest.raises(etwgpu.InputError):
            next(results)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(program, *call) for call in [good, bad] * 10]
    assert [call.exception() is None for call in calls] == [True, False] * 10
    for _ in range(10):
        model(*good)
    assert_close(program(*longer), model(*longer))
    assert not program.stats.cpu_ops


class Relay(nn.Module):
    """A state on the GPU, one on the host, an op on the CPU, and then a lookup that can fail."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("exact", torch.ones(3, dtype=torch.float64))

    def forward(self, x, index, seen):
        self.total.add_(x)
        seen.add_(1)
        self.exact.add_(self.total.double())
        return refuse_large(self.exact.float())[index]


def test_a_later_step_that_fails_takes_back_the_earlier_ones(load_on_gpu):
    program = load_on_gpu(Relay(), torch.zeros(3), ids(0, 1), torch.zeros(1))
    model, seen, expected = Relay(), torch.zeros(1), torch.zeros(1)
    for bad in [(torch.full((3,), 2000.0), ids(0, 1)), (torch.ones(3), ids(0, 3))] * 2:
        with pytest.raises(etwgpu.InputError):
            program(*bad, seen)
        x = torch.rand(3)
        assert_close(program(x, ids(2, 0), seen), model(x, ids(2, 0), expected))
        assert_close(seen, expected)


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_failure_on_the_host_takes_back_a_graph_or_every_round_of_a_loop(rounds):
    vector = TensorType(DType.float32, (4,))
    graph = Graph(
        inputs=[InputSpec(0, "x", vector)],
        states=[StateSpec(1, "total", "", vector, Ref(2))],
        nodes=[Node("aten.add.Tensor", (Ref(0), Ref(1)), {}, (2,))],
        outputs=[Ref(2)],
    )
    x, total, divisor, count, done, quotient = range(6)
    tensor = TensorSlot(vector, False, (0,), "", "", None)
    steps = [
        GpuStep(graph, [x], [total]),
        HostStep(Node("add", (Ref(count), 1), {}, (count,))),
        HostStep(Node("eq", (Ref(count), rounds), {}, (done,))),
        *([Jump([done], 0)] if rounds > 1 else []),
        HostStep(Node("floordiv", (1, Ref(divisor)), {}, (quotient,))),
    ]
    store = WeightStore(get_device(), None)
    shared = ProgramState(store, lambda undo: lambda graph: GraphRunner(graph, store, Options(undo=undo)))
    method = MethodSteps([tensor, tensor, 0, 0, False, 0], steps, [total])
    interpreter = Interpreter("forward", [x, divisor], method, shared)
    tasks = interpreter.tasks([total], on_device=False, every_step=True)
    for calls in (1, 2, 3):
        with pytest.raises(etwgpu.InputError, match="floordiv failed"):
            interpreter.start(tasks, [np.full(4, 100, "f"), 0])
        values, _ = interpreter.start(tasks, [np.ones(4, "f"), 1])
        assert values[total].tolist() == [rounds * calls] * 4


def test_powers_on_the_host_are_exact_or_raise():
    power = scalars.FUNCTIONS["pow"]
    assert (power(3, 39), power(4, 0.5)) == (3**39, 2.0)
    for base, exponent in [(-8, 0.5), (9, 10**12)]:
        with pytest.raises((ValueError, OverflowError)):
            power(base, exponent)
