import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import Dim

import etwgpu
import etwgpu.bridge
from etwgpu.serialization import pte

pytestmark = pytest.mark.skipif("sys.platform == 'win32'", reason="the bridge builds with GCC or Clang")


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)
        self.register_buffer("calls", torch.ones(7))

    def forward(self, x):
        self.calls += 1
        return self.second(torch.sigmoid(self.first(x) / self.calls)), x[1:] > 0


@pytest.fixture(scope="module")
def mixed():
    model = Mixed().eval().requires_grad_(False)
    exported = torch.export.export(model, (torch.randn(3, 5),), dynamic_shapes=[{0: Dim("n", min=3, max=9)}])
    partitioners = [etwgpu.WgpuPartitioner(block=["aten.sigmoid"]), XnnpackPartitioner()]
    edge = to_edge_transform_and_lower(exported, partitioner=partitioners[:1]).to_backend(partitioners[1])
    etwgpu.bridge.register()
    return model, edge.to_executorch().buffer


def test_executorch_runs_a_file_that_mixes_us_with_xnnpack(mixed):
    model, file = mixed
    calls = pte.read(memoryview(file)).methods["forward"].instructions
    assert [call.backend for call in calls if call] == ["WgpuBackend", "XnnpackBackend", "WgpuBackend"]

    method = Runtime.get().load_program(file).load_method("forward")
    for rows in (3, 9, 4):
        x = torch.randn(rows, 5)
        torch.testing.assert_close(tuple(method.execute([x])), model(x))


def test_executorch_runs_a_language_model_whose_weights_were_streamed(llama):
    etwgpu.bridge.register()
    model, file = llama
    program, ids = Runtime.get().load_program(file), torch.randint(300, (1, 6))
    method = program.load_method("forward")
    for start, stop in ((0, 5), (5, 6)):
        (logits,) = method.execute([ids[:, start:stop], torch.arange(start, stop)])
        torch.testing.assert_close(logits, model(ids).logits[:, stop - 1], rtol=1e-4, atol=1e-4)
    assert program.load_method("get_max_context_len").execute([]) == [64]


def test_random_ops_draw_anew_at_each_call_and_each_load(export):
    etwgpu.bridge.register()
    file, x = export(lambda x: torch.rand_like(x) + x, torch.ones(2000)).buffer, torch.ones(2000)
    one, other = (Runtime.get().load_program(file).load_method("forward") for _ in range(2))
    draws = torch.stack([method.execute([x])[0].clone() for method in (one, one, other)]) - x
    assert draws.min() >= 0 and draws.max() <= 1 and (draws.mean(1) - 0.5).abs().max() < 0.04
    assert (torch.corrcoef(draws) - torch.eye(3)).abs().max() < 0.15


def test_a_failure_reaches_the_caller_and_its_cause_the_log(mixed, caplog):
    damaged = mixed[1].replace(etwgpu.serialization.blob._SCHEMA.identifier, b"????")
    with pytest.raises(RuntimeError):
        Runtime.get().load_program(damaged).load_method("forward")
    assert "does not hold an etwgpu graph" in caplog.text
