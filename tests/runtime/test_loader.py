"""What a second process can leave out."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from executorch import exir
from torch import nn

import etwgpu
from etwgpu.serialization import blob, model

SCRIPT = """
import sys, numpy as np, etwgpu
x = np.load("x.npy")
np.save("y.npy", [etwgpu.load(name)(x) for name in ("ours.pte", "plain.pte")])
print(*{"etwgpu.ops", "etwgpu.planner", "etwgpu.shaders", "jinja2", "wgpu", "torch"} & set(sys.modules))
"""


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh()).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def content(export, net):
    return bytes(export(net, torch.zeros(3, 5)).buffer)


def test_a_load_whose_plan_is_cached_imports_no_compiler(net, content, tmp_path):
    (tmp_path / "ours.pte").write_bytes(content)
    plain = exir.to_edge(torch.export.export(net, (torch.zeros(3, 5),))).to_executorch()
    (tmp_path / "plain.pte").write_bytes(plain.buffer)
    environment = os.environ | {"ETWGPU_CACHE": str(tmp_path / "cache"), "ETWGPU_PUBLIC_API": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)

    def imports():
        np.save(tmp_path / "x.npy", x := torch.randn(3, 5))
        command = [sys.executable, "-c", SCRIPT]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), net(x).expand(2, 3, 7))
        return printed.split()

    assert "etwgpu.planner" in imports()
    assert imports() == []


def test_nodes_are_decoded_only_when_needed_and_other_bytes_are_checked_anew(
    net, content, tmp_path, monkeypatch
):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path / "cache"))
    x = torch.randn(3, 5)
    etwgpu.load(content)
    (path := tmp_path / "m.pte").write_bytes(content)
    with monkeypatch.context() as patch:
        patch.delattr(blob, "read")
        program = etwgpu.load(path)
        torch.testing.assert_close(program(x), net(x))
    path.write_bytes(b"")
    (stored,) = model.read(content).methods["forward"].blobs.values()
    assert program.method().sole_executable.graph.nodes == stored.graph.nodes
    other = etwgpu.load(content.replace(b"aten.tanh.", b"aten.sinh."))
    torch.testing.assert_close(other(x), net[0](x).sinh())
    for _ in range(2):
        with pytest.raises(etwgpu.Unsupported, match="aten.none"):
            etwgpu.load(content.replace(b"aten.tanh.", b"aten.none."))
