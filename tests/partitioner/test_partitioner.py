import pytest
import torch
from executorch import exir
from executorch.devtools.backend_debug import get_delegation_info
from executorch.devtools.etrecord import parse_etrecord
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu
from etwgpu.serialization import model as files

pytestmark = pytest.mark.usefixtures("export")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.act = nn.Linear(8, 8), nn.Tanh()

    def forward(self, x):
        return self.linear(self.act(self.linear(x))) + x.exp()


def exported():
    return torch.export.export(Block(), (torch.zeros(3, 8),), dynamic_shapes=[{0: Dim("n", min=1, max=8)}])


def check(file, **loading):
    program = etwgpu.load(file, **loading)
    for rows in (8, 1):
        x = torch.randn(rows, 8)
        assert_close(program(x=x), Block()(x))
    return program


@pytest.mark.parametrize(
    "lower",
    [
        lambda program, partitioner: exir.to_edge_transform_and_lower(program, partitioner=[partitioner]),
        lambda program, partitioner: exir.to_edge(program).to_backend(partitioner),
    ],
    ids=["to_edge_transform_and_lower", "to_backend"],
)
def test_both_pipelines_give_one_delegate_that_executorchs_tools_read(lower):
    edge = lower(exported(), partitioner := etwgpu.WgpuPartitioner())
    info = get_delegation_info(edge.exported_program().graph_module)
    assert info.num_delegated_subgraphs == 1 and info.num_delegated_nodes >= 5 and not partitioner.omissions
    file = edge.to_executorch().buffer
    (plan,) = deserialize_pte_binary(file).program.execution_plan
    assert [delegate.id for delegate in plan.delegates] == ["WgpuBackend"] and not plan.operators
    assert check(file).stats.cpu_ops == []


@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        ({"block": ["aten.tanh"]}, "block list"),
        ({"block": [torch.ops.aten.tanh.default]}, "block list"),
        ({"allow": [torch.ops.aten.linear, "aten.add.Tensor", "aten::exp"]}, "allow list"),
    ],
)
def test_an_op_kept_off_the_gpu_has_a_reason_and_runs_on_the_cpu(export, lists, reason):
    file = export(exported(), **lists).buffer
    method = files.read(file).methods["forward"]
    (omission,) = method.signature.omissions
    assert (omission.op, omission.module) == ("aten.tanh.default", "act") and reason in omission.reason
    assert omission.source.startswith("test_partitioner.py:") and len(method.blobs) == 2
    assert check(file).stats.cpu_ops == ["aten.tanh.default"]


def test_a_split_keeps_the_batch_dynamic_under_the_edge_verifier():
    class Gate(nn.Module):
        def forward(self, x):
            (a, b), (c, d), (e, _) = x.chunk(2, dim=1), x.split(4, dim=1), x.split([4, 4], dim=-1)
            return a * d + b * c - e

    program = torch.export.export(Gate(), (torch.zeros(3, 8),), dynamic_shapes=[{0: Dim("n", min=0, max=8)}])
    file = exir.to_edge_transform_and_lower(program, partitioner=[etwgpu.WgpuPartitioner()]).to_executorch()
    for x in (torch.randn(5, 8), torch.randn(0, 8)):
        assert_close(etwgpu.load(file.buffer)(x), Gate()(x))


def test_python_floats_keep_their_digits(load_on_gpu):
    def model(wide, half):
        shifted = (wide * 0.1).add_(1e-9) / 3.3
        return 0.7 - shifted, nn.functional.softplus(wide, 0.3), wide // 0.1, half * 1e5, half / 1e-5

    example = torch.linspace(0, 1, 11, dtype=torch.float64), torch.linspace(0, 0.5, 5).half()
    ours, theirs = load_on_gpu(model, *example)(*example), model(*example)
    assert_close(ours[:3], theirs[:3], rtol=1e-14, atol=0)
    assert_close(ours[3:], theirs[3:])


def test_a_model_with_nothing_delegated_keeps_its_names(export):
    assert "aten.exp.default" in check(export(exported(), allow=[]).buffer).stats.cpu_ops


def test_weights_go_to_a_data_file(export, tmp_path):
    export(exported(), data_file="weights").save(tmp_path / "m.pte")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.pte", "weights.ptd"]
    check(tmp_path / "m.pte", data=tmp_path / "weights.ptd")
    with pytest.raises(etwgpu.FormatError, match="m.pte: its weight .* is missing; if it is in a .ptd"):
        etwgpu.load(tmp_path / "m.pte")


def test_an_etrecord_maps_our_nodes_to_the_models(export, tmp_path):
    export(exported(), generate_etrecord=True).get_etrecord().save(str(tmp_path / "record"))
    record = parse_etrecord(str(tmp_path / "record"))
    (delegate,) = record._delegate_map["forward"].values()
    handles = {node.meta.get("debug_handle") for node in record.edge_dialect_program.graph.nodes}
    mapped = {handle for group in delegate["delegate_map"].values() for handle in group}
    assert delegate["name"] == "WgpuBackend" and len(mapped) >= 5 and mapped <= handles


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"precision": "f8"}, "precision is 'f8'"), ({"block": ["aten.tahn"]}, "'aten.tahn' is not an op")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(etwgpu.ExportError, match=message):
        etwgpu.WgpuPartitioner(**settings)


@pytest.mark.parametrize("blocked", [False, True])
def test_a_recurrent_layer_stays_whole_from_torchs_export_and_when_blocked(blocked, load_on_gpu):
    model = torch.nn.GRU(4, 4)
    x = torch.randn(3, 2, 4)
    source = model if blocked else torch.export.export(model, (x,))
    program = load_on_gpu(source, x, block=["aten.gru"] if blocked else [])
    torch.testing.assert_close(program(x), model(x))
    assert program.stats.cpu_ops == (["aten.gru.input"] if blocked else [])
    assert program.stats.dispatches < 8
