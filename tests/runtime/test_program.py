import collections
import dataclasses
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu
from etwgpu.runtime.gpu.device import get_device


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 5)

    def forward(self, x, offset, *, mask):
        logits = self.linear(x) + offset
        return {"logits": logits, "extra": [logits * mask, x]}


def scorer_call(rows):
    return (torch.randn(rows, 3), torch.randn(rows, 5)), {"mask": torch.randn(rows, 1)}


@pytest.fixture(scope="module")
def path(export, tmp_path_factory):
    rows = {0: Dim("rows", min=1, max=8)}
    path = tmp_path_factory.mktemp("program") / "scorer.pte"
    export(Scorer(), *scorer_call(4), dynamic_shapes=dict.fromkeys(("x", "offset", "mask"), rows)).save(path)
    return path


@pytest.fixture(scope="module")
def program(path):
    with etwgpu.load(path) as program:
        yield program


def check(program, rows=4):
    args, kwargs = scorer_call(rows)
    assert_close(program(*args, **kwargs), Scorer()(*args, **kwargs))


def test_a_call_takes_eagers_arguments_and_gives_its_results(program):
    for rows in (4, 8, 1, 3):
        check(program, rows)
    (x, offset), kwargs = scorer_call(2)
    assert_close(program(offset=offset, x=x, **kwargs), Scorer()(x, offset, **kwargs))
    assert program.stats.dispatches > 0 and program.stats.gpu_bytes > 0 and program.stats.cpu_ops == []


def test_numpy_in_gives_numpy_out_that_survives_the_next_call(program):
    (x, offset), kwargs = scorer_call(3)
    given = x.numpy()
    out = program(given, offset.numpy(), mask=kwargs["mask"].numpy())
    check(program, 3)
    assert type(out["logits"]) is np.ndarray and not np.shares_memory(out["extra"][1], given)
    assert_close(torch.from_numpy(out["logits"]), Scorer()(x, offset, **kwargs)["logits"])


def test_odd_layouts_are_ordinary_input(program):
    x, offset, mask = torch.randn(3, 4, requires_grad=True).T, torch.randn(4, 10)[:, ::2], torch.ones(4, 1)
    frozen = np.broadcast_to(np.float32(1), (4, 1))
    assert_close(program(x, offset, mask=frozen), Scorer()(x, offset, mask=mask))


X, OFFSET, MASK = torch.zeros(4, 3), torch.zeros(4, 5), {"mask": torch.zeros(4, 1)}


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X.double(), OFFSET), MASK, "x: the dtype is float64, but this file takes float32"),
        ((X.numpy().astype(np.int32), OFFSET), MASK, "x: the dtype is int32, but this file takes float32"),
        ((X[0], OFFSET), MASK, r"x: the shape is \[3\], but this file takes 2 dimensions"),
        ((torch.zeros(9, 3), OFFSET), MASK, "x: dimension 0 is 9, but this file takes 1 to 8"),
        ((torch.zeros(4, 2), OFFSET), MASK, "x: dimension 1 is 2, but this file takes 3"),
        ((X, OFFSET[:3]), MASK, "offset: dimension 0 is 3, but it must be 4, since x: dimension 0 is 4"),
        ((X, [1.0]), MASK, "offset: expected a tensor, but got list"),
        ((X, None), MASK, "offset: expected a tensor, but got NoneType"),
        ((X.to("meta"), OFFSET), MASK, "x: this tensor cannot be read"),
        ((X,), MASK, r"takes 3 arguments \(x, offset, mask=\), but offset is missing"),
        ((X, OFFSET, X), {}, "got 3 by position"),
        ((X, OFFSET), {"masks": X}, "got the unknown masks"),
        ((X, OFFSET), {"x": X}, "got x twice"),
    ],
)
def test_bad_input_is_named_and_leaves_the_program_working(program, args, kwargs, message):
    with pytest.raises(etwgpu.InputError, match=message):
        program(*args, **kwargs)
    check(program)


def test_only_the_chosen_outputs_come_back(program):
    args, kwargs = scorer_call(2)
    expected = Scorer()(*args, **kwargs)
    out = program.run(args, kwargs, outputs=["extra.0", "logits"])
    assert list(out) == ["extra.0", "logits"]
    assert_close([out[0], out.logits], [expected["extra"][0], expected["logits"]])
    assert_close(program.run(args, kwargs, outputs=[-1])[0], expected["extra"])
    with pytest.raises(etwgpu.InputError, match="no result 'logit'. This method returns: logits, extra.0"):
        program.run(args, kwargs, outputs=["logit"])


def test_results_left_on_the_device_feed_another_call(program):
    (x, offset), kwargs = scorer_call(2)
    first = program.run((x, offset), kwargs, on_device=True)
    assert all(isinstance(t, etwgpu.DeviceTensor) for t in (first["logits"], *first["extra"]))
    expected = Scorer()(x, Scorer()(x, offset, **kwargs)["logits"], **kwargs)
    assert_close(program(first["extra"][1], first["logits"], **kwargs), expected)


def test_eight_threads_share_one_program(program):
    model, calls = Scorer(), [scorer_call(1 + i % 8) for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(
            list(pool.map(lambda call: program.run(*call), calls)), [model(*a, **k) for a, k in calls]
        )


def test_a_program_pickles_by_path_or_with_its_bytes(program, path):
    pickled = pickle.dumps(program)
    assert len(pickled) < 1000
    check(pickle.loads(pickled))
    check(pickle.loads(pickle.dumps(etwgpu.load(bytearray(path.read_bytes())))))


def test_a_program_on_a_given_device_pickles_with_its_driver(path, each_driver, monkeypatch):
    device = get_device()
    monkeypatch.delenv("ETWGPU_DRIVER")
    with etwgpu.load(path, device=device) as program, pickle.loads(pickle.dumps(program)) as copy:
        assert copy.device is device
        check(copy)


def test_a_closed_program_frees_its_memory_and_says_so(path):
    with etwgpu.load(path) as program:
        check(program)
    assert program.stats.gpu_bytes == 0
    with pytest.raises(etwgpu.Error, match="closed"):
        check(program)


def test_a_file_overwritten_after_loading_is_an_error(path, tmp_path):
    copy = tmp_path / "copy.pte"
    copy.write_bytes(path.read_bytes())
    program = etwgpu.load(copy, lazy=True)
    copy.write_bytes(b"")
    with pytest.raises(etwgpu.FormatError, match="was overwritten"):
        check(program)


class Keeper(nn.Module):
    """It has a state with a first value, and a table that only the CPU can use."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((4,), 5.0))
        self.register_buffer("table", torch.arange(50_000, dtype=torch.float64))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 1, (self.table * x[0].double()).sum()


def test_what_happens_to_the_file_later_gives_an_error_or_the_old_numbers(export, tmp_path):
    content = bytes(export(Keeper(), torch.ones(4)).buffer)

    def rewrite(path):
        before = path.stat()
        with path.open("r+b") as file:
            file.write(bytes(len(content)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def replace(path):
        path.with_suffix(".new").write_bytes(b"another")
        path.with_suffix(".new").replace(path)

    harmful = [lambda path: os.truncate(path, 0), rewrite]
    harmless = [
        replace,
        os.remove,
        lambda path: path.rename(path.with_suffix(".old")),
        lambda p: p.chmod(0o400),
    ]
    for n, change in enumerate(harmful + harmless):
        (path := tmp_path / f"{n}.pte").write_bytes(content)
        program, model, x = etwgpu.load(path), Keeper(), torch.full((4,), n + 1.0)
        assert_close(program(x), model(x))
        change(path)
        if change in harmful:
            with pytest.raises(etwgpu.FormatError, match="was overwritten"):
                program.reset()
        else:
            version = program.state_version
            program.reset()
            assert program.state_version != version
            model = Keeper()
        assert_close(program(x), model(x))


def test_a_written_argument_must_have_its_memory_to_itself(load_on_gpu):
    def model(written, read):
        written.add_(1)
        return written * read

    program = load_on_gpu(model, torch.zeros(4), torch.zeros(4))
    both = torch.arange(8.0)
    kept = program.run([torch.zeros(4), torch.ones(4)], on_device=True)
    with torch.inference_mode():
        frozen = torch.zeros(4)
    for args, message in [
        ((both[:4],) * 2, "shares memory with read"),
        ((both[:4], both[3:7]), "shares memory with read"),
        ((both.numpy()[:4], both[2:6]), "shares memory with read"),
        ((kept, kept), "shares memory with read"),
        ((both[:1].expand(4), torch.ones(4)), "several of its elements"),
        ((frozen, torch.ones(4)), "read-only"),
    ]:
        with pytest.raises(etwgpu.InputError, match=f"written: .*{message}"):
            program(*args)
    eager = torch.arange(8.0)
    assert_close(program(both[::2], both[1::2]), model(eager[::2], eager[1::2]))
    assert_close(both, eager)


def test_unknown_methods_and_options_are_named(program, path):
    with pytest.raises(etwgpu.InputError, match="no method 'decode'. Its methods are: forward"):
        program.method("decode")
    with pytest.raises(etwgpu.Error, match="fuze"):
        etwgpu.load(path, fuze=False)


def test_loading_and_running_leave_torch_unimported(path):
    script = f"""
import sys, numpy as np, etwgpu
x, offset = np.zeros((2, 3), "f"), np.zeros((2, 5), "f")
print(*etwgpu.load({str(path)!r})(x, offset, mask=x[:, :1])["logits"][0])
assert not {{"torch", "executorch"}} & set(sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert_close(torch.tensor([float(word) for word in printed.split()]), Scorer().linear.bias)


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="test_program.Pair")
Point = collections.namedtuple("Point", "x y")


def test_nested_arguments_and_results_keep_their_structure(load_on_gpu):
    def model(pair, table, scale, unused, nothing):
        y = pair.low * scale + table["a"][0]
        return Pair(y, pair.high - table["b"]), Point(y, y), (None, 3, 2.5, True), {}

    x = torch.arange(3.0)
    args = [Pair(x, x + 1), {"a": [x + 2], "b": x + 3}, 2.0, x + 4, None]
    program = load_on_gpu(model, *args)
    pair, point, plain, empty = program(args[0], {"b": x + 3, "a": (x + 2,)}, *args[2:])
    assert_close([pair.low, pair["high"], pair[0]], [x * 3 + 2, x * 0 - 2, x * 3 + 2])
    assert_close([point.x, point[1]], [x * 3 + 2] * 2)
    assert point.x.data_ptr() != point.y.data_ptr() and plain == (None, 3, 2.5, True) and empty == {}
    for position, value, message in [
        (1, {"a": [x]}, r"table: expected a mapping with the keys \['a', 'b'\]"),
        (1, {"a": [x, x], "b": x}, "table.a: expected a sequence of 1 items, but got a list of 2"),
        (1, {"a": [x[:2]], "b": x}, "table.a.0: dimension 0 is 2"),
        (2, 3.0, "scale: export fixed this argument at 2.0, but got 3.0"),
        (3, x.int(), "unused: the dtype is int32"),
        (4, x, "nothing: export fixed this argument at None, but got a Tensor"),
    ]:
        with pytest.raises(etwgpu.InputError, match=message):
            program(*args[:position], value, *args[position + 1 :])


def test_derived_and_unbounded_sizes(load_on_gpu):
    def model(pairs, longer, free):
        return pairs.view(-1, 2) * 2, longer + 1, free * 2

    n = Dim("n", min=1, max=9)
    shapes = [{0: 2 * n}, {0: n + 3}, {0: Dim("free")}]
    program = load_on_gpu(model, torch.zeros(8), torch.zeros(7), torch.zeros(5), dynamic_shapes=shapes)
    for sizes in [(18, 12, 700), (2, 4, 1), (8, 7, 5)]:
        args = [torch.arange(float(size)) for size in sizes]
        assert_close(program(*args), model(*args))
    for sizes, message in [
        ((7, 7), "pairs: dimension 0 is 7"),
        ((8, 8), "longer: dimension 0 is 8, but it must be 7"),
    ]:
        with pytest.raises(etwgpu.InputError, match=message):
            program(*map(torch.zeros, sizes), torch.zeros(2))


def test_integers_as_inputs_and_outputs(load_on_gpu):
    def model(x, n):
        return x[:n] + n, x.shape[0] * 2 + n

    program = load_on_gpu(model, torch.zeros(6), 3, dynamic_shapes=[{0: Dim.AUTO}, Dim.AUTO])
    for length, n in [(6, 3), (9, 5), (4, np.int64(2))]:
        x = torch.arange(float(length))
        assert_close(program(x, n), model(x, int(n)))
    with pytest.raises(etwgpu.InputError, match="n: expected an integer, but got float"):
        program(x, 2.5)


def test_bfloat16_is_float32_to_numpy(load_on_gpu):
    x = torch.tensor([1.00390625, 1.01171875, -3.3, float("inf"), float("nan")])
    program = load_on_gpu(torch.neg, x.bfloat16())
    assert_close(program(x.bfloat16()), -x.bfloat16(), rtol=0, atol=0, equal_nan=True)
    np.testing.assert_array_equal(program(x.numpy()), -x.bfloat16().float().numpy(), strict=True)
