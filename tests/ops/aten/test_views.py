import pytest
import torch
import torch.nn.functional as F

from tests.ops.samples import WIDTHS, distinct


def test_slices_and_selects_follow_the_live_length(check):
    def model(x):
        return x[:, -3:], x[:, :-1], x[:, 1::3], x[:, 5:2], x[:, -1], x[:, -2], x[:, x.shape[1] // 2 :]

    check(model, distinct(2, 9), dynamic=[[1]], runs=[distinct(2, n) for n in (65, 6, 257, 64)], exact=True)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bool, torch.int8, torch.float16, torch.int64], ids=str
)
def test_elements_of_any_size_move_at_any_width(dtype, check):
    def model(x):
        moved = x.T.reshape(-1), x.flip(1), x.roll(2, 1), x.repeat(2, 3), x[:1].expand(5, -1)
        return moved, torch.cat([x, x[:, :1], x], 1), F.pad(x, (1, 2, 1, 0), value=1), x.tril(1)

    runs = [(distinct(3, n) % 101 * (distinct(3, n) % 3 > 0)).to(dtype) for n in (9, *WIDTHS)]
    check(model, runs[0], dynamic=[[1]], runs=runs, exact=True)


def test_a_cat_and_a_pad_leave_no_stale_tail(check):
    def model(a, b):
        return torch.cat([a, b * 2], 1), F.pad(a, (0, 24 - a.shape[1]), value=-1.0)

    shapes = [{1: torch.export.Dim("m", min=2, max=24)}, {1: torch.export.Dim("n", min=1, max=33)}]
    runs = [(distinct(2, m), -distinct(2, n)) for m, n in ((6, 4), (24, 33), (3, 2), (2, 1))]
    check(model, *runs[0], dynamic_shapes=shapes, runs=runs, exact=True)


def test_a_cat_of_more_inputs_than_a_shader_binds(check):
    check(
        lambda *parts: torch.cat(parts, 1), *(distinct(3, 1 + n % 4) + 100 * n for n in range(37)), exact=True
    )


def test_empty_tensors_join_multiply_and_come_back(check):
    def model(empty, x):
        return torch.cat([empty, x, empty], 1), empty.mT @ empty, empty + 1, x[:, 9:]

    check(model, torch.empty(2, 0, 3), distinct(2, 5, 3), exact=True)


def test_rearrangements(check):
    def model(x):
        pads = [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")]
        windows = x.unfold(2, 3, 2), F.unfold(x, 2), x.diagonal(1, 1, 3), x.as_strided((3, 4), (2, 5), 1)
        parts = x.split([1, 3], 1), x.unbind(0), x.view(2, 2, 2, 3, 2, 4, 1).permute(5, 0, 3, 6, 1, 4, 2)
        return pads, windows, parts, F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), x.view(torch.int16)

    check(model, distinct(2, 4, 6, 4), exact=True)


def test_writes_into_views(check):
    def model(x):
        y = x.clone()
        y[1, 1::2] = -x[0, :3]
        y[:, -1] = 7
        y.diagonal().mul_(3)
        return y

    check(model, distinct(4, 7), exact=True)


def test_one_tensor_as_several_operands_and_results(check):
    def model(x):
        y = x * x
        return y, y, x, x[1:] - x[:-1], x @ x.T, torch.cat([x, x])

    check(model, distinct(4, 5), exact=True)


def test_ranges_with_fractions_in_their_bounds(check):
    def model(x):
        bounds = [(0.0, -8.000001, -4.0), (-0.9, 2.1, 2.0), (0, 7, 1.5), (0, 3.1, 1)]
        return [
            torch.arange(*given, dtype=dtype) + x
            for given in bounds
            for dtype in (torch.int64, torch.float32)
        ]

    check(model, torch.tensor(0), exact=True)
