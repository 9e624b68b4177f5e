"""Damaged files give a result or an etwgpu.Error, soon and in little memory."""

import contextlib
import random
import struct
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch import nn
from torch.export import Dim

import etwgpu
from etwgpu import ops
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType, WeightSpec
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.runtime.methods.steps import GpuStep
from etwgpu.serialization import blob, checks, model, pte, vulkan
from etwgpu.serialization.flatbuffer import Schema
from etwgpu.testing import goldens


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.linear = nn.Conv2d(2, 2, 2), nn.Linear(3, 2)

    def forward(self, x):
        y = self.linear(self.conv(x).relu())
        return {"y": torch.cat([y, y[:, :, 1:] * 2], 2).softmax(-1), "sum": x.sum(0)}


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1))

    def forward(self, x):
        self.total.add_(x.mean())
        return torch.cond(self.total > 0, torch.sin, torch.cos, (super().forward(x)["y"],))


@pytest.fixture(scope="module")
def samples(export, bundled, tmp_path_factory):
    """For each format, a good file and the function that reads it as far as is possible without a GPU."""

    def exported(module):
        return torch.export.export(module, (torch.ones(2, 2, 4, 4),), dynamic_shapes=[{0: Dim("n", max=4)}])

    def whole(file, data=None):
        read = model.read(file, data)
        for schedule in steps_of(read).values():
            for step in schedule.steps:
                if isinstance(step, GpuStep):
                    ops.lower(step.graph, read.data)

    def delegate(file):
        read = model.read(file)
        call = next(i for i in read.methods["forward"].code.instructions if hasattr(i, "blob"))
        return bytes(call.blob), lambda key: read.named.get(key, memoryview(b"")), len(call.args)

    folder = tmp_path_factory.mktemp("samples")
    export(exported(Net()), data_file="weights").save(folder / "m.pte")
    fixed = torch.export.export(Net(), (torch.ones(2, 2, 4, 4),))
    stock = exir.to_edge_transform_and_lower(fixed, partitioner=[VulkanPartitioner()])
    ours, data, _ = delegate(export(exported(Net())).buffer)
    theirs, stock_data, count = delegate(stock.to_executorch().buffer)
    x = torch.ones(2, 2, 4, 4)
    etwgpu.testing.save_goldens(folder / "golden", lambda x, n: (torch.fft.fft(x), x > n, n), [(x, 3)])
    return {
        "golden": ((folder / "golden").read_bytes(), goldens.read),
        "bpte": (bundled(nn.ReLU(), x, x), lambda file: whole(goldens.read(file)[0] or b"")),
        "pte": (export(exported(Branching())).buffer, whole),
        "plain pte": (exir.to_edge(exported(Branching())).to_executorch().buffer, whole),
        "ptd": ((folder / "weights.ptd").read_bytes(), lambda file: whole(folder / "m.pte", file)),
        "blob": (ours, lambda file: ops.lower(blob.read(file).graph, data)),
        "vulkan": (
            theirs,
            lambda file: ops.lower(vulkan.read(memoryview(file), [DType.float32] * count).graph, stock_data),
        ),
    }


def damaged(file, rng):
    if rng.random() < 0.1:
        return file[: rng.randrange(len(file))]
    data, used = bytearray(file), np.flatnonzero(np.frombuffer(file, np.uint8))
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        # Much of a file is padding.
        at = int(rng.choice(used)) if rng.random() < 0.7 else rng.randrange(len(data))
        if (how := rng.randrange(4)) == 0:
            data[at] = rng.randrange(256)
        elif how == 1:
            data[at] = (data[at] + rng.choice([-4, -1, 1, 4])) % 256
        else:
            word = rng.choice([0, 1, 2, 7, 255, 1 << 16, 2**31 - 1, 2**31, 2**32 - 1])
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", word)
    return bytes(data)


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
@pytest.mark.parametrize("count", [150, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["pte", "plain pte", "ptd", "blob", "vulkan", "golden", "bpte"])
def test_fuzzing(samples, kind, count):
    (file, read), refused, slowest = samples[kind], 0, 0
    read(file)
    with memory_limit(2 << 30):
        for seed in range(count):
            began = time.process_time()
            try:
                read(damaged(file, random.Random(seed)))
            except etwgpu.Error:
                refused += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
            slowest = max(slowest, time.process_time() - began)
    print(f"{kind}: {refused} of {count} refused, the slowest in {slowest:.2f} s")
    assert 0 < refused < count and slowest < 5


@contextlib.contextmanager
def memory_limit(extra):
    """Where the system allows it, makes a MemoryError of using `extra` more bytes."""
    try:
        import resource

        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
    except (ImportError, OSError):
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not an ExecuTorch program"),
        (b"PK\3\4" + bytes(40), "such as a .pt2: lower it with etwgpu.export"),
        (b"\0\0\0\0FT01FH01", "pass it as data="),
        (b"\x40\0\0\0ET12", "cut short"),
        ("no such file.pte", "no such file.pte: No such file"),
        (".", "Cannot load"),
        (7, "it is a int; pass a path or bytes"),
    ],
)
def test_what_is_no_pte_is_named(source, message):
    with pytest.raises(etwgpu.FormatError, match=message):
        etwgpu.load(source)


N = sym.symbol("n", 1, 9)
X = InputSpec(0, "x", TensorType(DType.float32, (N,)))
NEG = Node("aten.neg.default", (Ref(0),), {}, (1,))


def nested(depth):
    size = N
    for divisor in range(depth):
        size = sym.mod(size * size + 1, 1000 - divisor)
    return size


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph([X], nodes=[replace(NEG, args=(Ref(1),))]), "value 1 is used before it is defined"),
        (Graph([X], nodes=[NEG, NEG]), "value 1 is defined twice"),
        (Graph([X], outputs=[sym.symbol("m")]), "follows from no input"),
        (Graph([X], outputs=[nested(60)]), "nested too deeply"),
        (Graph([X], [WeightSpec(1, "w", TensorType(DType.int8, (1 << 30, 1 << 30)))]), "larger than 1 TiB"),
        (Graph([replace(X, type=TensorType(DType.int8, (1,) * 33))]), "33 dimensions; the limit is 32"),
        (Graph([X], precision="f8"), "precision 'f8' is unknown"),
    ],
)
def test_a_graph_beyond_the_limits_is_refused(graph, message):
    with pytest.raises(etwgpu.FormatError, match=message):
        blob.read(blob.write(blob.Blob(graph)))


def test_a_newer_version_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blob, "VERSION", blob.VERSION + 1)
        newer = blob.write(blob.Blob(Graph()))
    with pytest.raises(etwgpu.FormatError, match="upgrade etwgpu"):
        blob.read(newer)


def test_shared_offsets_cannot_unfold_without_end():
    schema = Schema('file_identifier "TREE"; root_type Tree; table Tree { children: [Tree]; }')
    # The header, one vtable, and then 50 tables, each with the next as both of its children.
    data = struct.pack("<I4s4H", 16, b"TREE", 6, 8, 4, 0)
    data += b"".join(struct.pack("<i4I", 8 + 20 * level, 4, 2, 8, 4) for level in range(50))
    data += struct.pack("<i2I", 8 + 20 * 50, 4, 0)
    with pytest.raises(etwgpu.FormatError, match="more items than it can hold"):
        schema.decode(memoryview(data))


def test_every_kind_of_argument_survives_the_blob():
    args = (
        Ref(0),
        None,
        True,
        -(2**63),
        0.1,
        float("-inf"),
        "tänh",
        DType.bfloat16,
        [[1], [], [Ref(0), None]],
    )
    node = Node(
        "custom.op.default", args, {"alpha": 1.0, "size": N * N // 2 + 3}, (None, 1), "a.b", "m.py:1: x"
    )
    read = blob.read(blob.write(blob.Blob(Graph([X], nodes=[node], outputs=[Ref(1), 2.5, None])))).graph
    (n,) = read.inputs[0].type.shape
    assert (sym.low(n), sym.high(n)) == (1, 9) and read.outputs == [Ref(1), 2.5, None]
    assert read.nodes == [replace(node, kwargs={"alpha": 1.0, "size": n * n // 2 + 3})]
    assert list(map(type, checks.flat(read.nodes[0].args))) == list(map(type, checks.flat(args)))


def test_weights_are_mapped_and_not_copied(export, tmp_path):
    export(Net(), torch.ones(2, 2, 4, 4)).save(tmp_path / "m.pte")
    views = model.read(tmp_path / "m.pte").named.values()
    assert len(views) >= 4 and {type(view.obj) for view in views} == {type(pte.view(tmp_path / "m.pte").obj)}
