"""The player against the Python runtime."""

import pytest
import torch
import torchvision
import transformers
from torch.export import Dim

from etwgpu.llm import huggingface
from etwgpu.testing.comparison import leaves
from etwgpu.testing.tolerance import relative_error
from tests.browser import InBrowser


@pytest.fixture
def same(page, etwgpu_load):
    def same(file, plan, runs, limit=1e-4):
        here, there = etwgpu_load(file.buffer), InBrowser(page, file.buffer, plan)
        for run in runs:
            for ours, theirs in zip(leaves(there(*run)), leaves(here(*run)), strict=True):
                assert relative_error(ours, theirs) <= limit

    torch.manual_seed(0)
    return same


@pytest.mark.slow
def test_an_int8_network_of_convolutions(same, export):
    block = torchvision.models.resnet.BasicBlock(16, 16)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3, 2), torch.nn.MaxPool2d(2), block).eval()
    runs = [(torch.randn(1, 3, 32, 32),) for _ in range(2)]
    same(export(model, runs[0], quantize="int8", calibration=runs), "software", runs, 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_resnet18(quantize, same, export):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    same(export(model, x, quantize=quantize, calibration=[x]), "software", [(x,)], 2e-2 if quantize else 1e-4)


@pytest.mark.slow
def test_a_layer_of_minilm_at_three_shapes(same, export):
    def call(batch, length):
        return torch.randint(100, (batch, length)), (
            torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        ).long()

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 1, "num_attention_heads": 12}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes)).eval()
    file = export(model, call(2, 9), dynamic_shapes=[{0: Dim("batch", max=4), 1: Dim("length", max=40)}] * 2)
    same(file, "software", [call(1, 5), call(2, 33), call(1, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["fast", "portable"])
def test_an_int4_decoder_over_20_steps(plan, same, decoder):
    ids = torch.randint(300, (1, 29))
    same(
        decoder,
        plan,
        [(ids[:, :9], torch.arange(9)), *((ids[:, [n]], torch.tensor([n])) for n in range(9, 29))],
    )


@pytest.fixture(scope="module")
def decoder(small):
    return huggingface.export(small("llama", num_hidden_layers=1), 32, "int4")


def test_branches_sizes_from_data_and_changed_inputs(page, export):
    def model(x, n):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        x.mul_(2)
        return {"large": y[y > 0.5], "head": y[:n], "count": x.shape[0]}

    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC]
    program = InBrowser(page, export(model, (torch.ones(9), 3), dynamic_shapes=shapes).buffer, "portable")
    for x in (torch.rand(70), -torch.rand(300), torch.rand(5)):
        torch.testing.assert_close([program(ours := x.clone(), 4), ours], [model(x, 4), x])


def test_a_product_of_ragged_live_sizes_compiles_on_the_software_adapter(export, same):
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    file = export(lambda a, b: a @ b, (torch.ones(9, 7), torch.ones(7, 5)), dynamic_shapes=shapes)
    same(file, "software", [(torch.randn(m, k), torch.randn(k, n)) for m, k, n in ((9, 7, 5), (2, 33, 65))])
