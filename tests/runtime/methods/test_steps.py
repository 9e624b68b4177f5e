"""State, control flow, the CPU fallback, and files with no delegate."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from executorch import exir
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.testing import assert_close

import etwgpu

pytestmark = pytest.mark.filterwarnings("ignore:Mutation on a buffer")


def module(function):
    return type("Module", (nn.Module,), {"forward": staticmethod(function)})()


def plain(model, example, dynamic_shapes=None, **config):
    """The file that ExecuTorch writes by itself."""
    exported = torch.export.export(model, example, dynamic_shapes=dynamic_shapes)
    return exir.to_edge(exported).to_executorch(exir.ExecutorchBackendConfig(**config))


@pytest.fixture(params=["delegated", "plain"])
def either(request, export):
    write = export if request.param == "delegated" else plain
    return lambda model, *example, **more: etwgpu.load(write(model, example, **more).buffer)


@torch.library.custom_op("etwgpu_tests::halves", mutates_args=())
def halves(x: torch.Tensor, shift: float) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise ValueError("no NaN, please")
    return x / 2 + shift, x / 2 - shift


halves.register_fake(lambda x, shift: (torch.empty_like(x), torch.empty_like(x)))


class Tally(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(64, 64, dtype=dtype), requires_grad=False)
        self.register_buffer("total", torch.arange(64, dtype=dtype))
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        before = self.total * self.calls
        self.total.add_((x @ self.weight)[0])
        self.calls.add_(1)
        return before + self.total.view(1, 64)

    def peek(self, x):
        return x @ self.weight + self.total

    def through_cpu(self, x):
        a, b = halves(self.total + x[0], 1.0)
        self.total.copy_(a)
        return b * self.total, self.total


def follows(program, model, names):
    """Calls of these methods, then the same again after a reset."""
    for _ in range(2):
        eager = copy.deepcopy(model)
        for name in names:
            x = torch.randn(1, 64, dtype=model.weight.dtype)
            assert_close(program.method(name)(x), getattr(eager, name)(x), rtol=1e-4, atol=1e-4)
        program.reset()


def test_methods_share_weights_and_state_and_reset_restores_it(export):
    model, names = Tally(), ("forward", "peek", "through_cpu")
    file = export(
        {name: getattr(model, name) for name in names},
        dict.fromkeys(names, torch.zeros(1, 64)),
        constant_methods={"width": 64, "about": ("tally", 0.5), "table": torch.eye(2)},
    ).buffer
    assert len(file) < 2 * model.weight.nbytes
    program = etwgpu.load(file)
    follows(
        program,
        model,
        ["peek", "forward", "forward", "peek", "through_cpu", "forward", "through_cpu", "peek"],
    )
    assert program.method("width")() == 64 and program.method("about")() == ("tally", 0.5)
    program.method("table")()[0] = 7
    np.testing.assert_array_equal(program.method("table")(), np.eye(2))


def test_a_buffer_that_several_delegates_read_follows_another_method(export):
    class Model(Tally):
        def around(self, x):
            return halves(x @ self.weight + self.total, 0.0)[0] @ self.weight * self.total

    model, names = Model(), ("forward", "around")
    file = export({name: getattr(model, name) for name in names}, dict.fromkeys(names, torch.zeros(1, 64)))
    program, x = etwgpu.load(file.buffer), torch.randn(1, 64)
    for name in ("around", "forward", "around"):
        assert_close(program.method(name)(x), getattr(model, name)(x), rtol=1e-3, atol=1e-2)


def test_buffers_of_a_plain_file_stay_on_the_gpu():
    file = plain(Tally(), (torch.zeros(1, 64),), passes=[InitializedMutableBufferPass(["total"])])
    program = etwgpu.load(file.buffer)
    follows(program, Tally(), ["forward"] * 3)
    assert program.stats.cpu_ops == []


def test_float64_runs_on_the_cpu_unless_narrowed(load_on_gpu):
    model, x = Tally(torch.float64), torch.full((1, 64), 1 + 2**-40, dtype=torch.float64)
    exact, narrow = (load_on_gpu(model, x, narrow_f64=narrow) for narrow in (False, True))
    assert_close(exact(x), copy.deepcopy(model)(x), rtol=1e-14, atol=0)
    assert "aten.add.Tensor" in exact.stats.cpu_ops
    exact.reset()
    for program in (exact, narrow):
        follows(program, model, ["forward"] * 2)
    assert narrow.stats.cpu_ops == []


def test_changed_inputs_are_written_back(either):
    def model(x, cache):
        cache.mul_(2).add_(x)
        return cache - 1

    program, x = either(module(model), torch.zeros(3), torch.zeros(3)), torch.arange(3.0)
    cache, array = torch.ones(3), np.ones(6, "f")
    assert_close([program(x, cache), cache], [x + 1, x + 2])
    program(x.numpy(), array[::2])
    assert array.tolist() == [2, 1, 3, 1, 4, 1]
    kept = program.run((x, cache), on_device=True)
    program(x, kept)
    assert kept.numpy().tolist() == (7 * x + 6).tolist()
    array.flags.writeable = False
    with pytest.raises(etwgpu.InputError, match="writes to this argument, but it is read-only"):
        program(x, array[:3])


def test_cond_follows_data_and_sizes(either):
    def model(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x - 1, (x,))
        return torch.cond(x.shape[0] > 4, lambda y: y + 10, lambda y: y * 3, (y,)) + 1

    program = either(module(model), torch.ones(3, 2), dynamic_shapes=[{0: Dim("n", max=9)}])
    for x in (torch.rand(3, 2), -torch.rand(7, 2), torch.rand(9, 2), -torch.rand(2, 2)):
        assert_close(program(x), model(x))
        assert program.stats.cpu_ops == []


def test_map_and_a_scan_that_follows_the_live_length(either):
    def model(xs, y, table):
        mapped = map_rows(lambda row, y: row * y + 1, table, y)
        return mapped, *scan(lambda carry, x: (carry * 0.5 + x, carry - x), y, xs)

    example = torch.ones(4, 3), torch.ones(3), torch.ones(5, 3)
    program = either(module(model), *example, dynamic_shapes=[{0: Dim("n", max=9)}, None, None])
    for length in (4, 9, 2):
        xs, y, table = torch.randn(length, 3), torch.randn(3), torch.randn(5, 3)
        carry, rows = y, []
        for x in xs:
            rows.append(carry - x)
            carry = carry * 0.5 + x
        assert_close(program(xs, y, table), (table * y + 1, carry, torch.stack(rows)))
        assert program.stats.cpu_ops == []


def test_export_warns_where_executorch_fixes_a_dynamic_size(export):
    with pytest.warns(UserWarning, match="fixed dimension 0 of xs at 4"):
        export(lambda xs: map_rows(torch.sin, xs), torch.ones(4, 3), dynamic_shapes=[{0: Dim.DYNAMIC}])


def test_sizes_that_depend_on_data(either):
    def model(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return x[:n] * 2, (x > 0).nonzero() + 1

    program = either(module(model), torch.ones(6), torch.tensor(2))
    for n in (2, 6, 0, 3):
        x = torch.randn(6)
        assert_close(program(x, torch.tensor(n)), model(x, torch.tensor(n)))
        assert program.stats.cpu_ops == []


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.linear = nn.Conv2d(3, 4, 3), nn.LayerNorm(4), nn.Linear(4, 6)
        self.conv.to(memory_format=torch.channels_last)

    def forward(self, x, *, bias):
        y = self.linear(self.norm(self.conv(x).relu().flatten(2).transpose(1, 2)))
        left, right = y.split(3, dim=-1)
        return {"y": (left * right + bias.view(1, 3)).softmax(-1), "steps": torch.arange(x.shape[2])}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shapes = {"x": {0: Dim("n", max=5), 2: Dim("h", min=4, max=12)}, "bias": None}
    exported = torch.export.export(
        Small(), (torch.zeros(2, 3, 6, 5),), {"bias": torch.zeros(3)}, dynamic_shapes=shapes
    )
    folder = tmp_path_factory.mktemp("small")
    file = exir.to_edge(exported, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    file = file.to_executorch(exir.ExecutorchBackendConfig(external_constants=True))
    file.save(str(folder / "small.pte"))
    file.write_tensor_data_to_file(str(folder))
    return folder / "small.pte", next(folder.glob("*.ptd"))


def test_a_file_with_no_delegate_runs_on_the_gpu_and_learns_its_dynamic_sizes(small):
    program, bias = etwgpu.load(small[0], data=small[1]), torch.randn(3)
    for number, (n, h) in enumerate([(2, 6), (5, 12), (1, 4), (3, 7)]):
        x, compiled = torch.randn(n, 3, h, 5), program.device.compiled
        assert_close(program(x, bias=bias), Small()(x, bias=bias), rtol=1e-4, atol=1e-4)
        assert program.stats.cpu_ops == [] and (number == 0 or program.device.compiled == compiled)
    with pytest.raises(etwgpu.InputError, match="input_0: dimension 0 is 6, but this file takes 0 to 5"):
        program(torch.zeros(6, 3, 6, 5), bias=bias)
    with pytest.raises(etwgpu.InputError):
        program(torch.zeros(2, 2, 6, 5), bias=bias)
    assert_close(program(x, bias=bias), Small()(x, bias=bias), rtol=1e-4, atol=1e-4)
    with pytest.raises(etwgpu.FormatError, match="pass that as data="):
        etwgpu.load(small[0])


def around_halves(x):
    a, b = halves(x.exp(), 0.25)
    return a * b + x, x * 2


@pytest.fixture(scope="module")
def custom(export):
    return export(around_halves, torch.zeros(4), dynamic_shapes=[{0: Dim.DYNAMIC}]).buffer


def test_a_custom_op_runs_on_the_cpu_and_shows_in_the_stats(custom):
    program, x = etwgpu.load(custom), torch.randn(9)
    with pytest.raises(etwgpu.InputError, match="halves.default failed on the CPU: no NaN, please"):
        program(x * torch.nan)
    assert_close(program(x), around_halves(x))
    assert program.stats.cpu_ops == ["etwgpu_tests.halves.default"]
    assert_close(program.run(x, outputs=[1])[0], x * 2)
    assert program.stats.cpu_ops == []


def test_an_op_that_torch_does_not_know_is_named_at_load(custom):
    with pytest.raises(etwgpu.Unsupported, match=r"etwgpu_tests.thirds.default(.|\n)*Import the module"):
        etwgpu.load(custom.replace(b"::halves", b"::thirds"))


def test_without_torch_a_plain_file_runs_and_missing_ops_are_listed_at_once(export, small, tmp_path):
    export(lambda x: halves(x, 1.0)[0].double().cos(), torch.zeros(2)).save(tmp_path / "missing.pte")
    script = f"""
import sys, numpy as np
sys.modules["torch"] = None
import etwgpu
program = etwgpu.load({str(small[0])!r}, data={str(small[1])!r})
print(program(np.zeros((2, 3, 6, 5), "f"), bias=np.zeros(3, "f"))["steps"])
etwgpu.load({str(tmp_path / "missing.pte")!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[0 1 2 3 4 5]\n"
    for part in (
        "Unsupported",
        "etwgpu_tests.halves",
        "aten.cos.default: WebGPU has no float64",
        "With torch",
    ):
        assert part in done.stderr


def test_a_delegate_of_another_backend_is_named(custom):
    with pytest.raises(etwgpu.Unsupported, match="backend 'MetaBackend'"):
        etwgpu.load(custom.replace(b"WgpuBackend", b"MetaBackend"))
