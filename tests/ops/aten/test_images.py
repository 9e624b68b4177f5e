import pytest
import torch
import torch.nn.functional as F

from tests.ops.samples import distinct, integers


def test_pools_at_live_sizes(check):
    def model(x):
        averages = [F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=counted) for counted in (True, False)]
        peaks = F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x, (2, 3), dilation=2)
        return averages, peaks, F.avg_pool2d(x, (3, 4), divisor_override=5), F.adaptive_avg_pool2d(x, (3, 2))

    runs = [-integers(2, 3, 9, 65).abs() - 1, integers(2, 3, 32, 12)]
    check(model, integers(2, 3, 12, 15), dynamic=[[2, 3]], runs=runs)


def test_pools_of_other_ranks(check):
    def model(x):
        deep = F.max_pool3d(x, 2, ceil_mode=True), F.avg_pool3d(x, 2, 1, 1), F.adaptive_avg_pool3d(x, 2)
        return deep, F.max_pool1d(x[0], 3), F.avg_pool1d(x[0], 2), F.adaptive_max_pool2d(x, 3, True)

    check(model, integers(2, 5, 7, 8))


@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "bilinear", pytest.param("bicubic", marks=pytest.mark.slow)]
)
def test_interpolation_up_down_and_to_one_row(mode, check):
    def model(x):
        variants = [{}] if "nearest" in mode else [{}, {"align_corners": True}, {"antialias": True}]
        sizes = [{"size": (11, 16)}, {"size": (1, 3)}, {"scale_factor": 1.7}]
        return [F.interpolate(x, mode=mode, **size, **variant) for size in sizes for variant in variants]

    check(model, torch.rand(2, 3, 5, 7), dynamic=[[2, 3]], runs=[torch.rand(2, 3, 9, 4)])


def test_nearest_follows_the_factor_or_the_sizes_as_eager_does(check):
    """Eager ignores a factor that leaves a size equal or doubled, but only for a small image."""

    def model(x):
        fixed = distinct(1, 1, 4, 9), distinct(1, 1, 4, 130)
        inputs = x, x[0], x[None, :, :, :3], *(y + x[0, 0, 0, 0] for y in fixed)
        return [F.interpolate(y, scale_factor=factor) for y in inputs for factor in (1.1, 2.2)]

    # The results' sides sum to 128 and to 129, at each factor.
    sizes = [(4, 4), (9, 109), (9, 110), (4, 55), (4, 56), (120, 7), (4, 9)]
    runs = [distinct(1, 2, *size) for size in sizes]
    check(model, distinct(1, 2, 14, 25), dynamic=[[2, 3]], runs=runs, exact=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sampling(mode, check):
    def model(x, grid):
        paddings = [("zeros", False), ("border", True), ("reflection", False)]
        return [F.grid_sample(x, grid, mode, *padding) for padding in paddings]

    check(model, torch.rand(2, 3, 5, 7), torch.randn(2, 4, 6, 2))


@pytest.mark.slow
def test_gradients(check):
    aten = torch.ops.aten

    def model(x, weight, scale):
        y = F.conv2d(x, weight, stride=2, padding=1, groups=2)
        settings = [2, 2], [1, 1], [1, 1], False, [0, 0], 2, [True] * 3
        peaks, places = aten.max_pool2d_with_indices(x, [2, 2])
        _, mean, rstd = aten.native_layer_norm(x, [4, 6, 7], x[0], x[1], 1e-5)
        _, *groups = aten.native_group_norm(x, scale, scale, 2, 4, 42, 2, 1e-5)
        return (
            aten.convolution_backward(y, x, weight, [6], *settings),
            aten.max_pool2d_with_indices_backward(peaks, x, [2, 2], [], [0], [1], False, places),
            aten.avg_pool2d_backward(peaks, x, [2, 2], [], [0], False, True, None),
            aten.native_layer_norm_backward(x.sin(), x, [4, 6, 7], mean, rstd, x[0], x[1], [True] * 3),
            aten.native_group_norm_backward(x.sin(), x, *groups, scale, 2, 4, 42, 2, [True] * 3),
        )

    check(model, torch.randn(2, 4, 6, 7), torch.randn(6, 2, 3, 3) / 4, torch.randn(4))
