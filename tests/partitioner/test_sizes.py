"""Sizes that depend on data, pass through floats, or are 1 in the example."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu
from tests.routes import Model, check, export, lower, to_backend

pytestmark = pytest.mark.usefixtures("export")


@pytest.mark.parametrize("route", [export, to_backend])
def test_masks_on_inner_dimensions(route):
    def pick(self, x, rows, columns):
        return x[:, rows][..., columns] + 1

    calls = [
        (torch.randn(2, 5, 6), torch.rand(5) < p, torch.rand(6) < q) for p, q in [(1, 1), (0, 1), (0.5, 0.5)]
    ]
    check(route, Model(pick), calls)


def test_slices_of_what_a_mask_left():
    def ends(self, x):
        kept = x[x > 0]
        return kept[:4], kept[-2:], kept[1::2]

    check(export, Model(ends), [(torch.randn(11) + shift,) for shift in (0, -9, 9)])


@pytest.mark.parametrize(("route", "dtype"), [(lower, torch.float32), (export, torch.float64)])
def test_bounds_and_ranges_from_a_tensor(route, dtype):
    def window(self, x, at):
        at = at.item()
        return x[:, at::2], x.select(0, at), torch.arange(at, at + 3)

    calls = [(torch.randn(6, 5, dtype=dtype), torch.tensor(at)) for at in (1, 5, -2)]
    check(route, Model(window), calls, cpu_ops=() if dtype is torch.float32 else None)


def test_a_cache_is_written_and_read_at_a_position_that_is_state():
    def append(self, x):
        start = self.length.item()
        self.cache[start : start + x.shape[0]] = x
        self.length.add_(x.shape[0])
        return self.cache[: self.length.item()] * 2

    model = Model(append, cache=torch.zeros(16, 2), length=torch.tensor(0))
    check(export, model, [(torch.randn(rows, 2),) for rows in (3, 2, 5)], [{0: Dim.DYNAMIC(max=8)}])


def test_a_write_through_a_slice_follows_pythons_rules_for_bounds():
    def negate(self, x, bounds):
        start, stop = bounds.tolist()
        y = x + 1
        y[start:stop] *= -1
        return y

    check(
        export,
        Model(negate),
        [(torch.randn(7), torch.tensor(b)) for b in ([1, 4], [-3, 99], [5, 2], [-9, -1])],
    )


def test_sizes_through_floats():
    def resize(self, x):
        n = x.shape[0]
        return x[: int(n * 0.7)] * n**-0.5, x.new_ones(math.ceil(n / 8)), x.new_ones(math.floor(n / 2.5))

    calls = [(torch.randn(n),) for n in (20, 30, 90, 41)]
    check(export, Model(resize), calls, [{0: Dim.DYNAMIC(min=20)}])


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC], ids=["auto", "dynamic"])
def test_pythons_own_functions_of_a_size(dim):
    model = Model(lambda self, x: x * math.sqrt(x.shape[0]) + float(x.shape[0]))
    check(export, model, [(torch.randn(n),) for n in (20, 7, 90)], [{0: dim}])


@pytest.mark.parametrize("route", [export, to_backend])
def test_sizes_at_which_the_models_code_goes_another_way_are_refused(route):
    def parity(self, x):
        return x * 2 if x.shape[0] % 3 else -x

    with pytest.warns(UserWarning, match=r"(?s)test_sizes.py:\d+: return x \* 2 if.*torch.cond"):
        program = etwgpu.load(route(Model(parity), (torch.ones(4),), (({0: Dim.AUTO},),)).buffer)
    for x in (torch.randn(8), torch.randn(1)):
        assert_close(program(x), x * 2)
    with pytest.raises(etwgpu.InputError, match="example's way at test_sizes.py"):
        program(torch.ones(6))


def test_arithmetic_that_executorch_lacks_outside_a_delegate_names_its_line():
    class Scale(nn.Module):
        def forward(self, x):
            return x / x.shape[0] ** 0.5

    with pytest.raises(etwgpu.ExportError, match=r"(?s)test_sizes.py:\d+: return x / .*pow.*on a tensor"):
        export(Scale(), (torch.ones(4, dtype=torch.float64),), [{0: Dim.DYNAMIC}])


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim("batch", max=8)], ids=["auto", "named"])
def test_a_batch_of_one_stays_dynamic(dim):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Flatten()).eval()
    program = etwgpu.load(export(model, (torch.ones(1, 3, 4),), [{0: dim}]).buffer)
    for batch in (5, 1, 2):
        x = torch.randn(batch, 3, 4)
        assert_close(program(x), model(x))


def test_a_batch_of_one_stays_dynamic_in_arguments_that_go_to_kwargs():
    def model(x, **others):
        return x + others["y"]

    example = {"y": torch.ones(1, 3), "x": torch.ones(1, 3)}
    file = etwgpu.export(model, kwargs=example, dynamic_shapes={name: {0: Dim.AUTO} for name in example})
    program = etwgpu.load(file.buffer)
    for batch in (4, 1):
        call = {name: torch.randn(batch, 3) for name in example}
        assert_close(program(**call), model(**call))


def test_an_integer_that_tracing_fixes_is_named():
    with pytest.warns(UserWarning, match="fixed k at 3, though"):
        export(lambda x, j, k: x + j if k == 3 else x, (torch.ones(2), 3, 3), [None, Dim.AUTO, Dim.AUTO])


@pytest.mark.parametrize("model", [lambda x: x.squeeze() * 2, lambda x: x * 2 if x.shape[0] == 1 else x * 3])
def test_a_model_that_depends_on_a_batch_of_one_is_right_for_it_and_warns(model):
    with pytest.warns(UserWarning, match="fixed dimension 0 of x at 1.*size of 2 or more"):
        program = etwgpu.load(export(model, (torch.ones(1, 3),), {"x": {0: Dim.AUTO}}).buffer)
    x = torch.randn(1, 3)
    assert_close(program(x), model(x))


def test_to_edge_keeps_a_named_batch_through_a_chunk_and_warns_of_any_other():
    def gate(self, x):
        a, b = x.chunk(2, 1)
        return (a - b).tanh().view(x.shape[0] * 3), a.split([1, 2], 1)[1]

    calls = [(torch.randn(rows, 6),) for rows in (5, 9, 1)]
    options = {"block": ["aten.tanh"], "cpu_ops": ["aten.tanh.default"]}
    check(to_backend, Model(gate), calls, [{0: Dim("rows", min=1, max=9)}], **options)
    with pytest.warns(UserWarning, match="fixed dimension 0 of .* at 5.*chunk"):
        to_backend(Model(gate), calls[0], (({0: Dim.AUTO},),))
