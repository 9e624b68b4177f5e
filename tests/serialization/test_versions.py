"""A file of each format version loads in every later release. `files/` never changes, and only grows."""

from pathlib import Path

import torch
from torch.export import Dim

import etwgpu
from etwgpu.serialization import blob

FILES = Path(__file__).with_name("files")


class Model(torch.nn.Module):
    """Its weights are whole numbers up to 7.5 times a power of two, so int4 keeps all but those of 7.5."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 3).requires_grad_(False)
        self.linear.weight.copy_((torch.arange(96).view(3, 32) * 7 % 15 - 7) / 4)
        self.linear.weight[:, 0] = 7.5 / 4
        self.linear.bias.copy_(torch.tensor([1, -2, 0.5]))
        self.register_buffer("total", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x, *, ids):
        y = self.linear(x[1::2]).softmax(1)
        self.total.add_(y.sum(0))
        return {"y": y[ids], "rows": x.shape[0] // 2}

    def twice(self):
        return self.total * 2


def write(path):
    """How `v1.pte` was made. A new version gets its file from this too."""
    model, shapes = Model(), {"x": {0: 2 * Dim("n", min=2, max=50)}, "ids": None}
    call = {"forward": torch.zeros(8, 32)}, {"forward": {"ids": torch.tensor([0, 1])}}
    options = {"dynamic_shapes": {"forward": shapes}, "quantize": "int4", "constant_methods": {"answer": 42}}
    etwgpu.export({"forward": model, "twice": model.twice}, *call, **options).save(path)


def write_with_data(folder, version):
    """How `v1-split.pte`, its weights `v1.ptd` and its goldens were made."""
    model = torch.nn.Sequential(Model().linear, torch.nn.Tanh())
    calls = [(torch.randn(rows, 32) / 8,) for rows in (2, 5)]
    file = etwgpu.export(model, calls[0], dynamic_shapes=[{0: Dim("n")}], data_file=f"v{version}")
    file.save(folder / f"v{version}-split.pte")
    etwgpu.testing.save_goldens(folder / f"v{version}.golden", model, calls)


def test_the_weights_and_goldens_of_each_version_are_read(etwgpu_load):
    for version in range(1, blob.VERSION + 1):
        file, data = FILES / f"v{version}-split.pte", FILES / f"v{version}.ptd"
        etwgpu.testing.assert_matches_goldens(FILES / f"v{version}.golden", file, data=data)
        x = torch.randn(3, 32) / 8
        torch.testing.assert_close(etwgpu_load(file, data=data)(x), Model().linear(x).tanh())


def test_the_file_of_each_version_runs(etwgpu_load):
    for version in range(1, blob.VERSION + 1):
        model, program = Model(), etwgpu_load(FILES / f"v{version}.pte")
        model.linear.weight[:, 0] = 7 / 4
        for rows in (4, 70):
            x, ids = torch.randn(rows, 32), torch.tensor([-1, 0])
            torch.testing.assert_close(program(x, ids=ids), model(x, ids=ids))
        torch.testing.assert_close(torch.from_numpy(program.method("twice")()), model.twice())
        assert program.method("answer")() == 42 and not program.stats.cpu_ops
