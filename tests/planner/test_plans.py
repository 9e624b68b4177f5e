"""What the planner promises of whole graphs: few dispatches, and no limit of the device in the way."""

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim

import etwgpu
from etwgpu.ir import sym
from etwgpu.testing.tolerance import relative_error

UNSPLIT = {"split": False}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_ten_elementwise_ops_and_views_are_one_dispatch(load_on_gpu):
    def model(x, y):
        z = ((x + y).relu().transpose(0, 1) * 2).sigmoid()[1:]
        return (z.reshape(-1) - 1).abs().sqrt()

    x, y = torch.randn(6, 9), torch.randn(9)
    program = load_on_gpu(model, x, y)
    torch.testing.assert_close(program(x, y), model(x, y))
    assert program.stats.dispatches == 1


def test_resnet18_takes_at_most_26_dispatches(load_on_gpu):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    program = load_on_gpu(model, x, load=UNSPLIT)
    assert relative_error(program(x), model(x)) < 1e-4
    assert program.stats.dispatches <= 26 and not program.stats.cpu_ops


def test_minilm_takes_at_most_65_dispatches(load_on_gpu):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes)).eval()
    ids, mask = torch.randint(100, (2, 24)), (torch.arange(24) < torch.tensor([[24], [9]])).long()
    program = load_on_gpu(model, ids, mask, dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}] * 2, load=UNSPLIT)
    assert relative_error(program(ids, mask)[0], model(ids, mask)[0]) < 1e-4
    assert program.stats.dispatches <= 65 and not program.stats.cpu_ops


@pytest.mark.parametrize(
    "layer", [nn.Softmax(1), nn.LayerNorm(70), nn.RMSNorm(70), nn.LogSoftmax(1)], ids=str
)
def test_a_softmax_or_norm_is_one_dispatch(layer, load_on_gpu):
    program = load_on_gpu(layer, x := torch.randn(5, 70))
    torch.testing.assert_close(program(x), layer(x))
    assert program.stats.dispatches == 1


def test_weights_and_activations_above_the_binding_limit_are_split(export):
    model = nn.Sequential(nn.Embedding(700, 64), nn.Linear(64, 600), nn.ReLU(), nn.Softmax(1))
    runs = [(torch.randint(700, (rows,)),) for rows in (3, 60, 40)]
    shapes, load = [{0: Dim("rows", max=60)}], {"max_binding_bytes": 1 << 16}
    etwgpu.testing.assert_matches_eager(model, runs[0], runs=runs, dynamic_shapes=shapes, load=load)


def test_a_kernel_with_more_inputs_than_bindings_is_split(export):
    def model(*parts):
        return torch.cat(parts), sum(parts)

    parts = tuple(torch.randn(3, 5) for _ in range(20))
    etwgpu.testing.assert_matches_eager(model, parts, load={"max_bindings": 8})


@pytest.mark.parametrize("f16", [True, False], ids=["as the device allows", "without shader-f16"])
def test_half_precision_keeps_range_where_it_is_needed(f16, export):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True)

        def forward(self, x):
            # The residual stream is beyond float16. A power of two scales exactly, fused into a sum or not.
            return self.layer(x * 2.0**16) - x * 2.0**16

    model, x = Block().eval(), torch.randn(2, 40, 64)
    etwgpu.testing.assert_matches_eager(
        model, x, precision="f16", max_error=1e-2, load={} if f16 else {"f16": False}
    )


def test_activations_share_memory(load_on_gpu):
    def chain(layers):
        model = nn.Sequential(*[nn.Sequential(nn.Softmax(0), nn.Softmax(1)) for _ in range(layers)])
        program = load_on_gpu(model, x := torch.randn(300, 200))
        torch.testing.assert_close(program(x), model(x))
        return program.stats.gpu_bytes

    assert chain(8) < 1.05 * chain(3)


def test_a_block_needs_little_more_memory_than_its_live_tensors(load_on_gpu):
    model, x = nn.Sequential(nn.Linear(384, 1536), nn.ReLU(), nn.Linear(1536, 384)), torch.randn(256, 384)
    program = load_on_gpu(model, x, load={"software": False})
    torch.testing.assert_close(program(x), model(x))
    assert program.method().sole_executable.gpu_bytes <= 1.01 * 2 * 256 * 1536 * 4


class Tail(nn.Module):
    """A block that treats rows apart, after one step that does not."""

    def __init__(self, cut, mixing=lambda h: h):
        super().__init__()
        self.cut, self.mixing, self.norm = cut, mixing, nn.LayerNorm(8)
        self.up, self.down, self.head = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 5)

    def forward(self, x):
        h = x.cumsum(1)
        h = self.mixing(h + self.down(self.up(self.norm(h)).relu()))
        return self.head(h * (h.pow(2).mean(-1, keepdim=True) + 1).rsqrt())[:, self.cut]


@pytest.mark.parametrize("cut", [-1, 0, slice(-2, None)], ids=str)
def test_the_last_layers_compute_only_the_rows_that_are_used(cut, load_on_gpu):
    model = Tail(cut)
    program = load_on_gpu(model, torch.randn(2, 9, 8), dynamic_shapes=[{1: Dim("rows", min=3, max=50)}])
    for x in (torch.randn(2, rows, 8) for rows in (3, 50)):
        torch.testing.assert_close(program(x), model(x))
    assert sum(sym.high(step.flops) for step in program.method().sole_executable.plan.steps) <= 2 * 4 * 296


@pytest.mark.parametrize(
    "mixing",
    [
        lambda h: h - h.mean(1, keepdim=True),
        lambda h: nn.functional.layer_norm(h, (8, 8)),
        lambda h: h + torch.arange(64.0).reshape(8, 8),
        lambda h: h * h.mean(-1)[0],
    ],
    ids=["mean", "norm", "table", "column"],
)
def test_rows_that_meet_are_all_computed(mixing, load_on_gpu):
    model, x = Tail(-1, mixing), torch.randn(2, 8, 8)
    torch.testing.assert_close(load_on_gpu(model, x)(x), model(x))
