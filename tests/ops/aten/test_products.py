import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.samples import WIDTHS, integers

# Without this, a software driver gets only its own small tiles.
GPU_TILES = {"software": False}


def test_a_product_of_three_live_sizes(check):
    sizes = [(9, 7, 5), (1, 257, 65), (257, 1, 63), (64, 255, 1), (65, 64, 256), (3, 63, 255)]
    runs = [(integers(m, k), integers(k, n)) for m, k, n in sizes]
    check(lambda a, b: (a @ b, b.T @ a.T), *runs[0], dynamic=[[0, 1], [0, 1]], runs=runs, exact=True)


@pytest.mark.parametrize(("depth", "width"), [(256, 64), (65, 63)])
def test_a_linear_layer_at_live_row_counts(depth, width, check):
    model = nn.Sequential(nn.Linear(depth, width), nn.ReLU())
    for tensor in model.parameters():
        tensor.data = integers(*tensor.shape)
    runs = [integers(rows, depth) for rows in (4, 5, *WIDTHS)]
    shapes = [{0: torch.export.Dim("rows", min=1, max=300)}]
    check(model, integers(20, depth), dynamic_shapes=shapes, runs=runs, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64, torch.float16], ids=str)
def test_batches_and_vectors(dtype, check):
    def model(a, b):
        return a @ b, a[0, 0, 0] @ b, a @ b[0, :, 0], torch.baddbmm(a[0, :, :, :1], a[0], b, alpha=2, beta=3)

    check(model, integers(2, 3, 5, 9, dtype=dtype), integers(3, 9, 6, dtype=dtype), exact=True)


def test_integer_products_truncate_their_factors(check):
    def model(a, b):
        return torch.baddbmm(a[:, :, :1], a, b, alpha=2.7, beta=-1.5)

    check(model, integers(3, 5, 9, dtype=torch.int32), integers(3, 9, 6, dtype=torch.int32), exact=True)


def test_more_batches_than_one_grid_dimension_holds(check):
    check(lambda a, b: a @ b, integers(66_001, 2, 3), integers(66_001, 3, 5), exact=True)


def test_a_product_deeper_than_a_driver_loops(check):
    a = integers(6, 300_000).sign()
    check(lambda a: (a @ a.T, a[:1] @ a.T), a, exact=True)


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.parametrize("load", [pytest.param({}, marks=pytest.mark.slow), GPU_TILES], ids=["own", "gpu"])
def test_convolutions_at_live_sizes(load, check):
    model = Each(
        [
            nn.Sequential(
                nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 12, 3, 2), nn.Conv2d(12, 5, 1)
            ),
            nn.Conv2d(6, 12, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 3), groups=6),
            nn.Conv2d(6, 10, (2, 3), stride=(3, 1), dilation=(1, 2), groups=2),
        ]
    )
    runs = [torch.randn(1, 6, 9, 65), torch.randn(3, 6, 21, 10)]
    check(model, torch.randn(2, 6, 13, 17), dynamic=[[0, 2, 3]], runs=runs, load=load)


def test_an_image_under_windows_that_overlap_much(check):
    """Its pixels get a fourth channel, which must add nothing, even beside an infinity."""
    model = Each([nn.Conv2d(3, 8, 7, 2, 3), nn.Conv2d(3, 5, 3, padding=(0, 2), dilation=(1, 2))])
    spotted = torch.randn(1, 3, 9, 30)
    spotted[0, 2, 4, 11] = torch.inf
    check(model, torch.randn(2, 3, 13, 17), dynamic=[[0, 2, 3]], runs=[spotted, torch.randn(3, 3, 21, 10)])


@pytest.mark.slow
def test_transposed_convolutions_and_other_ranks(check):
    flat = nn.Sequential(nn.Flatten(2), nn.Conv1d(14, 4, 5, 2, 3), nn.ConvTranspose1d(4, 3, 4, 3))
    deep = nn.Sequential(
        nn.Unflatten(1, (2, 7)), nn.Conv3d(2, 4, 3, padding=1), nn.ConvTranspose3d(4, 2, 2, 2)
    )
    grouped = nn.ConvTranspose2d(14, 6, (3, 2), (2, 3), output_padding=(0, 2), dilation=(2, 1), groups=2)
    check(Each([flat, deep, grouped, nn.ConvTranspose2d(14, 3, 3, 2, 1, 1)]), torch.randn(2, 14, 5, 6))


@pytest.mark.parametrize(
    ("head", "load"),
    [
        (8, {}),
        (22, GPU_TILES),
        pytest.param(64, GPU_TILES, marks=pytest.mark.slow),
        pytest.param(300, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_attention_at_live_lengths(head, load, check):
    def model(q, k, v, visible):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, visible, enable_gqa=True), attend(q[:, :2], k, v, is_causal=True, scale=0.3)

    def inputs(queries, keys):
        visible = torch.rand(2, 1, queries, keys) > 0.3
        visible[1, :, :2] = False
        return torch.randn(2, 4, queries, head), *torch.randn(2, 2, 2, keys, head), visible

    runs = [inputs(*sizes) for sizes in ((1, 257), (65, 1), (64, 63), (2, 700))]
    check(model, *inputs(9, 11), dynamic=[[2], [2], [2], [2, 3]], runs=runs, load=load)


def test_a_plain_softmax_over_hidden_keys_is_nan(check):
    def model(q, visible):
        return (q @ q.mT / 3).masked_fill(~visible, -torch.inf).softmax(-1) @ q

    check(model, torch.randn(2, 3, 9, 8), torch.ones(9, 9, dtype=torch.bool).tril(-2))


@pytest.mark.parametrize("layer", [pytest.param(nn.LSTM, marks=pytest.mark.slow), nn.GRU])
def test_recurrent_layers(layer, check):
    check(layer(5, 6, bidirectional=True).eval(), torch.randn(3, 2, 5))


@pytest.mark.parametrize(
    ("depth", "width"), [(64, 64), (6, 10), *(pytest.param(n, n, marks=pytest.mark.slow) for n in (80, 256))]
)
def test_few_queries_read_only_the_keys_that_the_mask_leaves(depth, width, check):
    def model(q, k, v, mask):
        lowest = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
        return [F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True) for m in (mask, lowest)]

    def call(queries, first, stop):
        keys, rows = torch.arange(300), torch.arange(queries)[:, None]
        mask = (keys >= first + rows) & (keys < stop + rows) & (keys % 7 != 3)
        return (
            torch.randn(1, 4, queries, depth),
            torch.randn(1, 2, 300, depth),
            torch.randn(1, 2, 300, width),
            mask,
        )

    runs = [call(1, 0, 1), call(1, 40, 297), call(2, 299, 300), call(1, 9, 9), call(70, 150, 215)]
    check(model, *call(3, 0, 65), dynamic=[(2,), (), (), (0,)], runs=runs)


def test_products_of_one_input_share_their_dispatches(load_on_gpu):
    layers = [nn.Linear(40, n).requires_grad_(False) for n in (24, 24, 8, 12)]

    def model(x):
        gate, up, k, v = (layer(x) for layer in layers)
        return F.silu(gate) * up, gate, k, v

    program = load_on_gpu(model, torch.randn(9, 40), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for x in (torch.randn(70, 40), torch.randn(3, 40), torch.randn(1, 40)):
        torch.testing.assert_close(program(x), model(x))
    assert program.stats.dispatches <= 3 and not program.stats.cpu_ops


def test_a_row_times_many_int4_columns(check):
    check(nn.Linear(2048, 16384), torch.randn(1, 2048), quantize="int4")
