import os
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu
from etwgpu.exporter import NotTraceable, trace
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


def test_only_torchs_own_failure_counts_as_not_traceable(export):
    with pytest.raises(NotTraceable) as caught:
        export(lambda x: x if x.sum() > 0 else -x, torch.ones(2))
    assert caught.value.__cause__ is not None
    with pytest.raises(etwgpu.ExportError) as caught:
        export(torch.neg, torch.ones(2), constant_methods={"odd": object()})
    assert not isinstance(caught.value, NotTraceable)


@pytest.mark.parametrize(
    ("layer", "effect"), [(nn.Dropout(0.1), "drop values"), (nn.BatchNorm1d(2), "update its statistics")]
)
def test_training_mode_is_warned_of_where_it_matters(layer, effect):
    model = nn.Sequential(nn.Linear(2, 2), layer)
    with pytest.warns(UserWarning, match=f"training mode, so 1 will {effect}.*eval"):
        trace(model, torch.ones(3, 2))
    layer.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trace(model, torch.ones(3, 2))
