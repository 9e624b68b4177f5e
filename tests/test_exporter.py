import os

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu
from etwgpu.serialization import model as files
from etwgpu.serialization.files import replacing


class Counter(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("count", torch.full((2,), start))

    def forward(self, x):
        self.count.add_(x)
        return self.count * 2


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        ("resnet", (), "model is a str"),
        (lambda x: x if x.sum() > 0 else -x, torch.ones(2), "torch.export cannot trace this model"),
        ({"a": torch.neg}, {"b": torch.ones(2)}, r"keys among \['a'\]"),
        (
            {"a": Counter(1.0), "b": Counter(2.0)},
            dict.fromkeys("ab", torch.ones(2)),
            "share the buffer 'count'",
        ),
        (
            lambda x: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), (x,)),
            torch.ones(2),
            "while_loop",
        ),
    ],
)
def test_a_model_that_cannot_be_exported_says_why(export, model, example, message):
    with pytest.raises(etwgpu.ExportError, match=message):
        export(model, example)


def test_an_export_leaves_the_model_as_it_was(export):
    model = Counter(1.0)
    export(model, torch.ones(2))
    assert model.count.tolist() == [1, 1]


def test_results_that_executorch_alone_refuses(load_on_gpu):
    def spectrum(x):
        return torch.fft.rfft(x).abs().max(dim=1)

    x = torch.randn(3, 16)
    program = load_on_gpu(spectrum, x)
    assert_close([program(x).values, program(x).indices], list(spectrum(x)), rtol=1e-4, atol=1e-4)
    assert program.stats.cpu_ops == []


@pytest.mark.parametrize(
    "model",
    [lambda x: x, lambda x: (x, x[:], torch.ones(2)), lambda x: x.shape[0] * 2, lambda x: x.view(-1, 1)],
    ids=["identity", "aliases", "size", "view"],
)
def test_models_that_compute_next_to_nothing(load_on_gpu, model):
    program, x = load_on_gpu(model, torch.zeros(4), dynamic_shapes=[{0: Dim.DYNAMIC}]), torch.arange(7.0)
    assert_close(program(x), model(x))
    assert program.stats.cpu_ops == []


def test_a_failed_write_leaves_the_old_file(export, tmp_path):
    (path := tmp_path / "m.pte").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["m.pte"] and path.read_bytes() == b"old"
    with pytest.raises(etwgpu.Error, match="Cannot write .*missing.*: No such file"):
        export(torch.neg, torch.ones(2)).save(tmp_path / "missing" / "m.pte")


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def load_whole(file):
    method = files.read(file.buffer).methods["forward"]
    assert len(method.blobs) == len(method.code.instructions) == 1
    return etwgpu.load(file.buffer)


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_resnet18_at_five_shapes(export):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    shapes = [{0: Dim("batch", min=1, max=8), 2: Dim.AUTO, 3: Dim.AUTO}]
    program = load_whole(export(model, torch.zeros(2, 3, 96, 128), dynamic_shapes=shapes))
    for batch, height, width in [(1, 64, 64), (2, 224, 160), (1, 97, 65), (4, 70, 131), (1, 33, 40)]:
        x = torch.randn(batch, 3, height, width)
        assert relative_error(program(x), model(x)) < 1e-4 and program.stats.cpu_ops == []


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_minilm_at_five_shapes(export):
    import transformers

    def call(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask.long()}

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    program = load_whole(export(model, (), call(2, 16), dynamic_shapes=dict.fromkeys(call(1, 1), sizes)))
    for size in [(1, 7), (3, 130), (2, 16), (9, 33), (1, 1)]:
        ours, theirs = program(**(inputs := call(*size))), model(**inputs)
        assert relative_error(ours.last_hidden_state, theirs.last_hidden_state) < 1e-4
        assert relative_error(ours[1], theirs.pooler_output) < 1e-4 and program.stats.cpu_ops == []
