"""What a second process can leave out."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch import nn

import etwgpu
from etwgpu import collector
from etwgpu.serialization import blob, model
from tests.runtime.gpu.processes import linux_only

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


@linux_only
@pytest.mark.parametrize("kind", ["ours", "stock", "no delegate", "weights apart"])
def test_close_lets_go_of_the_files_at_once(net, export, kind, tmp_path):
    x = torch.randn(3, 5)
    if kind in ("ours", "weights apart"):
        export(net, x, data_file=None if kind == "ours" else "weights").save(tmp_path / "m.pte")
    else:
        partitioners = [VulkanPartitioner()] if kind == "stock" else []
        edge = exir.to_edge_transform_and_lower(torch.export.export(net, (x,)), partitioner=partitioners)
        (tmp_path / "m.pte").write_bytes(edge.to_executorch().buffer)

    def held():
        descriptors = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return [text for text in (Path("/proc/self/maps").read_text(), *descriptors) if str(tmp_path) in text]

    with collector.paused():
        program = etwgpu.load(tmp_path / "m.pte", data=list(tmp_path.glob("*.ptd")))
        result = program(x)
        assert held()
        program.close()
        assert not held()
    torch.testing.assert_close(result, net(x))
    with pytest.raises(etwgpu.Error, match="closed"):
        program(x)
    program.close()


def test_a_file_that_windows_will_not_replace_is_explained_and_kept(net, export, tmp_path, monkeypatch):
    def refuse(source, target):
        error = PermissionError(13, "Access is denied", source, None, target)
        error.winerror = 5
        raise error

    (path := tmp_path / "m.pte").write_bytes(b"old")
    exported = export(net, torch.zeros(3, 5))
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(etwgpu.Error, match="m.pte: Access is denied. Windows .* close the programs"):
        exported.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
