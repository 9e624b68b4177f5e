import pytest
import torch
import torch.nn.functional as F

from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore


@pytest.mark.parametrize("dtype", [DType.float32, DType.float16], ids=str)
def test_swiglu_gates_its_second_operand_and_broadcasts(dtype):
    """The graph is made by hand, since ExecuTorch defines the op only from 1.6 on."""
    shapes = (3, 65), (65,)
    inputs = [InputSpec(n, f"x{n}", TensorType(dtype, shape)) for n, shape in enumerate(shapes)]
    graph = Graph(inputs, nodes=[Node("et_vk.swiglu.default", (Ref(0), Ref(1)), {}, (2,))], outputs=[Ref(2)])
    runner = GraphRunner(graph, WeightStore(get_device(), None))
    torch.manual_seed(0)
    first, other = (
        [(torch.randn(shape) * 40).to(getattr(torch, dtype.name)) for shape in shapes] for _ in "ab"
    )
    for gate, up in (first, other, first):
        (result,) = runner.run([gate.numpy(), up.numpy()])
        torch.testing.assert_close(torch.from_numpy(result), F.silu(gate) * up)
