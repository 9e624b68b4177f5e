import pytest
import torch
import torch.nn.functional as F

from tests.ops.samples import WIDTHS, integers


def extremes(x, dim):
    return x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim), *x.max(dim), x.sum(dim), (x > 0).any(dim)


def rows(width):
    """Ties everywhere, an all-negative row, and a row of equals."""
    x = integers(5, width)
    x[1], x[2] = -x[1].abs() - 1, -torch.inf
    return x


@pytest.mark.parametrize("width", WIDTHS)
def test_fixed_widths(width, check):
    check(lambda x: (extremes(x, 1), x[:2].softmax(1), x[3:].mean(1), x.T.amax(0)), rows(width))


@pytest.mark.parametrize("dim", [0, 1])
def test_live_widths(dim, check):
    runs = [rows(width).movedim(1, dim).contiguous() for width in (9, *WIDTHS, 3001)]
    check(lambda x: extremes(x, dim), runs[0], dynamic=[[dim]], runs=runs, exact=True)


def test_nan_wins_and_the_first_is_named(check):
    x = integers(3, 300)
    x[0, [70, 299]], x[2, 0] = torch.nan, torch.nan
    check(lambda x: (extremes(x, 1), x.max(), x.argmin()), x, exact=True)


def test_several_dimensions_at_a_high_rank(check):
    def model(x):
        return x.sum((0, 2, 5)), x.amax((1, 4), True), x.prod(3), x.softmax(2), x.var((0, 6)), (x > -4).all(4)

    check(model, integers(2, 3, 2, 5, 3, 2, 3))


def test_no_elements_and_no_dimensions(check):
    def model(empty, one):
        return empty.sum(1), empty.prod(1), empty.mean(1), empty.amax(0), empty.any(), one.sum(), one.argmax()

    check(model, torch.empty(2, 0, 3), torch.tensor(2.0), exact=True)


@pytest.mark.slow
def test_a_sum_of_millions_does_not_drift(check):
    x = 0.5 + torch.rand(1_500_001, 3) / 8
    x[-1] = 3
    check(lambda x: (x.sum(), x.mean(0), x.amax(0), x.argmax()), x, rtol=2e-6, atol=0)


def test_more_rows_than_one_grid_dimension_holds(check):
    check(lambda x: (x.expand(70_001, 130) * x[:130, 0]).amax(1), integers(70_001, 1), exact=True)


def test_norms_at_live_widths(check):
    def model(x):
        width = x.shape[-1:]
        return x.softmax(-1), x.log_softmax(1), F.layer_norm(x, width), F.rms_norm(x, width), x.logsumexp(-1)

    check(model, torch.randn(2, 3, 9), dynamic=[[2]], runs=[torch.randn(2, 3, n) * 30 for n in WIDTHS])


def test_norms_survive_a_large_mean(check):
    def model(x):
        return (
            F.layer_norm(x, [50]),
            F.group_norm(x, 2),
            F.instance_norm(x),
            x.var(-1),
            x.std((0, 2), correction=0),
        )

    check(model, torch.randn(2, 4, 50) + 1000, rtol=1e-3, atol=2e-3)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_variance_of_too_few_values(check):
    def model(x):
        return x[:0].var(), x[:, :1].var(1), x.var(1, correction=5), *torch.var_mean(x[:, :0], 1)

    check(model, torch.randn(3, 4))


def test_norms_with_weights_and_running_statistics(check):
    layers = torch.nn.GroupNorm(2, 6), torch.nn.BatchNorm1d(6).eval(), torch.nn.LayerNorm([6, 7])
    model = torch.nn.Sequential(*layers, torch.nn.RMSNorm(7), torch.nn.BatchNorm1d(6).train())
    for tensor in (*model.parameters(), layers[1].running_mean, layers[1].running_var):
        tensor.data.uniform_(0.5, 2)
    check(model, torch.randn(3, 6, 7), runs=[torch.randn(3, 6, 7)])


def test_running_totals_at_live_widths(check):
    def model(x):
        return x.cumsum(1), x.cumsum(0), (x > 0).cumsum(1), x.sign().cumprod(1), *x.cummax(1)

    check(model, integers(3, 9), dynamic=[[1]], runs=[integers(3, n) for n in (*WIDTHS, 5000)], exact=True)


def test_a_long_running_total(check):
    check(lambda x: x.cumsum(0), integers(70_001, dtype=torch.int64) * 2**30, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_sorting_is_stable_at_live_widths(dtype, check):
    def inputs(width):
        return integers(2, width, dtype=dtype) * 2**31

    def model(x):
        return *x.sort(stable=True), *x.sort(stable=True, descending=True), x.median(1).values

    shapes = [{1: torch.export.Dim("n", min=1, max=3000)}]
    check(model, inputs(9), dynamic_shapes=shapes, runs=map(inputs, (*WIDTHS, 2500)), exact=True)


def test_topk_and_searches(check):
    def model(x, edges):
        found = torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True)
        return *x.topk(5), *x.topk(2, 0, largest=False), *x.kthvalue(7), found

    x = torch.randperm(3 * 700).reshape(3, 700).float()
    x[1, 5] = torch.nan
    check(model, x, torch.arange(0.0, 2000, 70), exact=True)


def test_a_negated_tanh_keeps_its_value_across_a_barrier(check):
    """LLVM 15 miscompiles one way to write it."""
    check(lambda x: [(-x).tanh().softmax(1), (-x).tanh().sum(1), (-x).tanh().var(1)], torch.randn(1, 4, 1, 4))
