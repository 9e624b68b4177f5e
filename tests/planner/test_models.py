"""What the planner promises of exported models: few dispatches, and no limit of the device in the way."""

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim

import etwgpu
from etwgpu.testing.tolerance import relative_error

UNSPLIT = {"split": False}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.slow
def test_resnet18_takes_at_most_26_dispatches(load_on_gpu):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    program = load_on_gpu(model, x, load=UNSPLIT)
    assert relative_error(program(x), model(x)) < 1e-4
    assert program.stats.dispatches <= 26 and not program.stats.cpu_ops


@pytest.mark.slow
def test_minilm_takes_at_most_65_dispatches(load_on_gpu):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes)).eval()
    ids, mask = torch.randint(100, (2, 24)), (torch.arange(24) < torch.tensor([[24], [9]])).long()
    program = load_on_gpu(model, ids, mask, dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}] * 2, load=UNSPLIT)
    assert relative_error(program(ids, mask)[0], model(ids, mask)[0]) < 1e-4
    assert program.stats.dispatches <= 65 and not program.stats.cpu_ops


def test_weights_and_activations_above_the_binding_limit_are_split(export):
    model = nn.Sequential(nn.Embedding(700, 64), nn.Linear(64, 600), nn.ReLU(), nn.Softmax(1))
    runs = [(torch.randint(700, (rows,)),) for rows in (3, 60, 40)]
    shapes, load = [{0: Dim("rows", max=60)}], {"max_binding_bytes": 1 << 16}
    etwgpu.testing.assert_matches_eager(model, runs[0], runs=runs, dynamic_shapes=shapes, load=load)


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
