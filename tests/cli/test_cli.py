import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.export import Dim

from etwgpu import cli


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 3), nn.Tanh()

    def forward(self, x, shift):
        return {"y": self.act(self.linear(x) + shift), "best": x.argmax(1)}


@pytest.fixture(scope="module")
def made(export, tmp_path_factory):
    torch.manual_seed(0)
    folder, model, x, shift = tmp_path_factory.mktemp("cli"), Net(), torch.randn(5, 4), torch.randn(3)
    exported = torch.export.export(model, (x, shift), dynamic_shapes=[{0: Dim("n", min=1, max=9)}, None])
    torch.export.save(exported, folder / "m.pt2")
    export(exported).save(folder / "m.pte")
    export(exported, block=["aten.tanh"]).save(folder / "blocked.pte")
    export(Net(), (x, shift), dynamic_shapes=[{0: Dim("n", min=1, max=9)}, None]).save(folder / "other.pte")
    np.save(folder / "x.npy", np.asfortranarray(x))
    np.save(folder / "shift.npy", shift)
    np.save(folder / "long.npy", np.zeros((10, 4), np.float32))
    np.save(folder / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez_compressed(folder / "both.npz", shift=shift, x=x)
    safetensors.numpy.save_file({"x": x.numpy(), "shift": shift.numpy()}, folder / "both.safetensors")
    return folder, model(x, shift)["y"].detach().numpy()


@pytest.fixture
def etwgpu(made, monkeypatch, capsys):
    monkeypatch.chdir(made[0])

    def run(command, code=0):
        assert cli.main(command.split()) == code, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out + err

    return run


@pytest.mark.parametrize(
    "inputs", ["x.npy shift.npy", "shift=shift.npy x=x.npy", "both.npz", "both.safetensors"]
)
def test_run_takes_each_kind_of_input(inputs, etwgpu, made):
    etwgpu(f"run m.pte {inputs} -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], made[1], atol=1e-6)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.pte x.npy", "missing.pte"),
        ("run x.npy x.npy", "not an ExecuTorch program"),
        ("run m.pte x.npy", "shift"),
        ("run m.pte long.npy shift.npy", "x: dimension 0 is 10, but this file takes 1 to 9"),
        ("run m.pte objects.npy shift.npy", "objects.npy"),
        ("run m.pte both.npz --method back", "no method 'back'"),
        ("inspect .", "Cannot"),
        ("compare m.pt2", "Name the .pte"),
        ("compare x.npy m.pte", "neither saved goldens nor a .bpte"),
    ],
)
def test_a_mistake_gets_a_message_and_code_2(command, message, etwgpu):
    assert message in etwgpu(command, 2)
    assert message in etwgpu(f"{command} --json", 2)["message"]


def test_doctor_tests_the_adapter_and_an_unknown_one_is_code_3(etwgpu):
    assert "adapters" in etwgpu("doctor --json")
    assert "no-such-gpu" in etwgpu("run m.pte both.npz --device no-such-gpu", 3)


def test_inspect_shows_bounds_and_what_was_left_out(etwgpu):
    text = etwgpu("inspect blocked.pte")
    assert "1 to 9" in text and "aten.tanh.default" in text and "block list" in text
    assert "block list" not in json.dumps(etwgpu("inspect m.pte --json"))


def test_bench_and_profile_make_up_inputs(etwgpu):
    assert " ms" in etwgpu("bench m.pte --calls 3")
    assert "linear" in etwgpu("profile m.pte --calls 2 --trace trace.json")
    with open("trace.json") as file:
        key_range = [event for event in json.load(file)["traceEvents"] if event.get("args", {}).get("ops")]
    assert any("aten.linear.default" in span["args"]["ops"] for span in key_range)


def test_compare_passes_the_right_file_and_fails_another(etwgpu, made):
    assert etwgpu("compare m.pt2 m.pte --save-goldens m.golden --json")["ok"]
    assert (made[0] / "m-report.html").exists()
    assert etwgpu("compare m.pt2 other.pte --json", 1)["culprit"]["module"] == "linear"
    assert "cases match" in etwgpu("compare m.golden m.pte")
    assert "cases differ" in etwgpu("compare m.golden other.pte", 1)
    assert "On the CPU: aten.tanh" in etwgpu("compare m.golden blocked.pte --no-cpu", 1)
