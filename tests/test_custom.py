import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import etwgpu
from etwgpu import custom
from etwgpu.custom import math

DYNAMIC = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]}


@torch.library.custom_op("tests::softcap", mutates_args=())
def softcap(x: torch.Tensor, gain: torch.Tensor, cap: float = 3.0) -> torch.Tensor:
    return torch.where(x > 0, cap * torch.tanh(x * gain / cap), x)


@torch.library.custom_op("tests::window_sum", mutates_args=())
def window_sum(x: torch.Tensor, width: int) -> torch.Tensor:
    return F.pad(x, (width - 1, 0)).unfold(1, width, 1).sum(2).to(x.dtype)


softcap.register_fake(lambda x, *_: torch.empty_like(x))
window_sum.register_fake(lambda x, _: torch.empty_like(x))

WINDOW_SUM = """\
var total = x_at(index[0], index[1]);
for (var k = max(index[1] - width + 1, 0); k < index[1]; k++) {
    total += x_at(index[0], k); // `x` may have any dtype
}
store(index[0], index[1], total);
"""


def define_window_sum(body=WINDOW_SUM, grid=lambda x: None, **options):
    @custom.kernel("tests::window_sum", body, **options)
    def _(x, width):
        return custom.Result(x.shape, x.dtype, grid(x))


@pytest.fixture(autouse=True)
def definitions():
    @custom.formula("tests::softcap")
    def _(x, gain, cap=3.0):
        return math.where(x > 0, cap * math.tanh(x * gain / cap), x)

    define_window_sum()


def matches(model, x, **options):
    runs = [(x,), (torch.cat([x, x.flip(1)], 1).repeat(3, 9),)]
    etwgpu.testing.assert_matches_eager(model, (x,), runs=runs, **DYNAMIC, **options)


def test_a_formula_fuses_and_its_file_has_no_shader(export):
    layer = torch.nn.Linear(8, 16)
    gain = torch.rand(16)

    def model(x):
        return softcap(layer(x), gain) + 1

    file = export(model, torch.randn(5, 8)).buffer
    with etwgpu.load(file) as program:
        for x in torch.randn(2, 5, 8) * 9:
            torch.testing.assert_close(program(x), model(x))
        assert (program.stats.dispatches, program.stats.cpu_ops) == (1, [])
    assert b"tests.softcap.default" in file
    assert b"tanh" not in file


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_a_kernel_follows_the_live_sizes(dtype, each_driver, export):
    x = torch.randint(-9, 9, (3, 5)).to(dtype)
    matches(lambda x: window_sum(x * 2, x.shape[0]) + 1, x, rtol=0, atol=0)


def test_the_threads_of_a_workgroup_work_together(each_driver, export):
    body = """\
        if (thread < x_shape[1]) { row[thread] = x_at(index[0], thread); }
        workgroupBarrier();
        if (thread < x_shape[1]) { store(index[0], thread, ending_at(thread, width)); }
    """
    header = """\
        var<workgroup> row: array<f32, 128>;
        fn ending_at(last: i32, width: i32) -> f32 {
            var total = 0.0;
            for (var k = max(last - width + 1, 0); k <= last; k++) { total += row[k]; }
            return total;
        }
    """
    define_window_sum(body, lambda x: x.shape[:1], header=header, threads=128)
    matches(lambda x: window_sum(x, 3), torch.randn(2, 6))


def test_what_a_kernel_does_not_store_is_zero_at_every_call(load_on_gpu):
    define_window_sum("if (x_at(index[0], index[1]) > 0) { store(index[0], index[1], 1.0); }")
    program = load_on_gpu(lambda x: window_sum(x, 1), torch.ones(2, 4))
    for x in torch.randn(3, 2, 4):
        assert program(x).equal((x > 0).float())


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        return window_sum(self.total.add_(x), 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("store(index[0], index[1], x_at(index[0], far));", "window_sum.* reads x at index 4 of dimension 1"),
        ("store(index[0], far, x_at(index[0], index[1]));", "window_sum.* stores at index 4 of dimension 1"),
    ],
)
def test_an_index_out_of_range_is_an_error_that_leaves_the_state(body, message, each_driver, load_on_gpu):
    define_window_sum("let far = index[1] + i32(x_at(0, 0) > 50.0);\n" + body)
    ones = torch.ones(2, 4)
    program = load_on_gpu(Counter(), ones)
    with pytest.raises(etwgpu.InputError, match=message):
        program(ones * 99)
    assert program(ones).equal(ones)


def test_an_integer_too_large_for_wgsl_is_an_error(load_on_gpu):
    x = torch.ones(2, 2, dtype=torch.int64)
    with pytest.raises(etwgpu.InputError, match="x has the value 4294967296"):
        load_on_gpu(lambda x: window_sum(x, 1), x)(x << 32)


def test_a_body_that_does_not_compile_is_an_error_that_names_the_line(each_driver, load_on_gpu):
    define_window_sum(WINDOW_SUM.replace("total +=", "totl +="))
    with pytest.raises(
        etwgpu.Error, match=r"(?s)totl.*tests.window_sum.default, line 3 of its body"
    ) as raised:
        load_on_gpu(lambda x: window_sum(x, 1), torch.ones(2, 2))
    assert not isinstance(raised.value, etwgpu.DeviceError)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: custom.formula("softcap"), "like 'mylib::softcap'"),
        (lambda: custom.formula("aten::relu"), "one of etwgpu's own ops"),
        (lambda: custom.formula("tests::softcap")(lambda x: x), "must take the op's arguments"),
        (lambda: custom.formula("tests::softcap")(lambda x, gain: x.tanh()), "softcap.default failed.*tanh"),
        (lambda: custom.formula("tests::softcap")(lambda x, gain: None), "gave None"),
    ],
)
def test_a_bad_definition_is_named(define, message, export):
    with pytest.raises(etwgpu.ExportError, match=message):
        define()
        export(lambda x: softcap(x, x), torch.ones(2))


def test_a_changed_definition_plays_no_cached_plan(export, tmp_path, monkeypatch):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    factor = 1
    custom.formula("tests::softcap")(lambda x, gain: x * factor)
    x = torch.ones(3)
    file = export(lambda x: softcap(x, x), x).buffer
    for factor in (2, 3):
        assert etwgpu.load(file)(x).equal(x * factor)


def test_torch_compile_runs_it_on_the_gpu():
    x = torch.randn(3, 4)
    define_window_sum("store(index[0], index[1], 7.0);")
    assert torch.compile(lambda x: window_sum(x, 2), backend="etwgpu")(x).unique().tolist() == [7]


def test_a_command_imports_the_definition_and_needs_no_torch(export, tmp_path):
    export(lambda x: softcap(x, x), torch.ones(2)).save(tmp_path / "model.pte")
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    definition = "from etwgpu import custom\ncustom.formula('tests::softcap')(lambda x, gain: x + gain)"
    (tmp_path / "mine.py").write_text(definition)
    script = "import sys; sys.modules['torch'] = None; from etwgpu.cli import main; sys.exit(main())"

    def run(*options):
        command = [sys.executable, "-P", "-c", script, "run", "model.pte", "x.npy", "-o", "y.npz", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    assert "--import MODULE" in run()
    assert "Cannot import yours" in run("--import", "yours")
    run("--import", "mine")
    assert [y.tolist() for y in np.load(tmp_path / "y.npz").values()] == [[2, 4]]
