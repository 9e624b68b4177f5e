"""Products on the matrix units. Terms are small integers, so every sum is exact."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.plan.target import MatrixShape, best_shape
from etwgpu.shaders.kernels.matmul import matrix_tiles
from etwgpu.shaders.kernels.matmul.matrix_tiles import MatrixTile
from etwgpu.shaders.wgsl.routine import SUBGROUP_MATRIX
from tests.graphs import GPU, Sketch, live
from tests.shaders.running import check_calls, int4_weight, runner_for, small
from tests.shaders.test_tiled import ENDINGS, LAYOUTS, check_layer, check_sums, overflowing

I8 = DType.int8
# In matrices: m, n and k. Then down, across and sliced_k. Between them, they have several bands, threads
# that are left over, and slices.
SMALL = [(2, 2, 2, 2, 2, 1), (6, 3, 2, 2, 1, 1), (1, 2, 4, 1, 2, 4), (4, 6, 4, 2, 2, 2)]
GPU_TILES = [*matrix_tiles._HALVED, *matrix_tiles._TILES]
SHAPES = {
    "16x16x16": MatrixShape("f16", "f32", 16, 16, 16, 32),
    "8x8x8, float16 sums": MatrixShape("f16", "f16", 8, 8, 8, 32),
    "8x16x16": MatrixShape("f16", "f32", 8, 16, 16, 32),
    "subgroups of 64": MatrixShape("f16", "f32", 16, 16, 16, 64),
}


@pytest.fixture
def force(monkeypatch):
    return lambda tile: monkeypatch.setattr(matrix_tiles, "candidates", lambda *_: {tile: 1.0})


def small_tile(shape, sizes, **fields):
    m, n, k, *subgroups = sizes
    words = k * shape.k // (2 if shape.terms == "f16" else 4)
    return MatrixTile(shape, m * shape.m, n * shape.n, words, *subgroups, **fields)


def with_half_sums(device):
    """The device as one whose units only sum in float16."""
    shapes = tuple(shape for shape in device.target.matrices if shape.terms == shape.sums == "f16")
    return {"matrices": shapes}, best_shape(shapes, "f16")


def check_bytes(device, rows=131, depth=301, columns=70):
    g = Sketch()
    shapes = (rows, depth), (columns, depth)
    dequantize = "quantized_decomposed.dequantize_per_tensor.default"
    a, b = (g(dequantize, g.input(*shape, dtype=I8), 0.5, 0, -128, 127, I8) for shape in shapes)
    runner = runner_for(g, g("linear", a, b), device=device)
    check_calls(
        runner,
        lambda random: [random.integers(-128, 128, shape, np.int8) for shape in shapes],
        lambda a, b: [a.astype(np.int32) @ b.T.astype(np.int32) / 4],
    )
    return runner


@pytest.mark.parametrize(("sizes", "layout", "ending"), list(zip(SMALL, LAYOUTS, ENDINGS)), ids=str)
def test_each_way_to_cut_a_tile(sizes, layout, ending, matrix_device, force, kernels):
    columns, split_k = ending
    force(tile := small_tile(best_shape(matrix_device.target.matrices, "f16"), sizes, split_k=split_k))
    runner = check_layer(layout, columns, "f16", device=matrix_device)
    assert kernels.taken(runner) == {tile} and SUBGROUP_MATRIX in kernels[0].features


@pytest.mark.parametrize(("layout", "ending"), list(zip(LAYOUTS, ENDINGS)), ids=str)
def test_a_step_in_halves(layout, ending, matrix_device, force, kernels):
    """The last sweep over its columns leaves threads idle."""
    columns, split_k = ending
    shape = best_shape(matrix_device.target.matrices, "f16")
    force(tile := small_tile(shape, (8, 3, 64 // shape.k, 8, 1, 1), split_k=split_k, halved=True))
    assert kernels.taken(check_layer(layout, columns, "f16", device=matrix_device)) == {tile}


def test_int4_weights_in_halves_keep_the_scale_of_each(matrix_device, force, kernels):
    shape = best_shape(matrix_device.target.matrices, "f16")
    force(tile := small_tile(shape, (8, 3, 64 // shape.k, 8, 1, 1), halved=True))
    g = Sketch()
    weight, values = int4_weight(g, np.random.default_rng(1), 61, 160)
    runner = runner_for(g, g("linear", g.input(37, 160), weight), device=matrix_device, precision="f16")
    check_calls(runner, lambda random: [small(random, 37, 160)], lambda x: [x @ values.T])
    assert kernels.taken(runner) == {tile}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(GPU_TILES)))
def test_every_tile_of_a_gpu(number, matrix_device, force, kernels):
    """Where the device has less workgroup memory than a GPU, the steps are shorter."""
    m, n, k, *subgroups = GPU_TILES[number]
    if matrix_device.target.software:
        # Its matrices are half as wide. With four times as many, it compiles one shader for minutes.
        m, n, k = m // 2, n // 2, k // 2
    for terms in ("f16", "i8"):
        shape = best_shape(matrix_device.target.matrices, terms)
        tile = MatrixTile(shape, m, n, k, *subgroups, halved=GPU_TILES[number] in matrix_tiles._HALVED)
        if not tile.fits(matrix_device.target):
            tile = replace(tile, k=tile.k // 2)
        columns, split_k = ENDINGS[number % 4]
        force(tile := replace(tile, split_k=split_k))
        if terms == "f16":
            runner = check_layer(LAYOUTS[number // 4 % 4], columns, "f16", rows=259, device=matrix_device)
        else:
            runner = check_bytes(matrix_device, columns=columns)
        assert kernels.taken(runner) == {tile}


@pytest.mark.parametrize("sizes", SMALL[:2], ids=str)
def test_bytes(sizes, matrix_device, force, kernels):
    force(tile := small_tile(best_shape(matrix_device.target.matrices, "i8"), sizes))
    assert kernels.taken(check_bytes(matrix_device)) == {tile}


def test_float32_keeps_its_digits_and_float16_operands_use_the_units(matrix_device, kernels):
    g = Sketch()
    halves = g.input(9, 40, dtype=DType.float16), g.input(40, 8, dtype=DType.float16)
    runner = runner_for(g, g("mm", *halves), g("mm", g.input(9, 40), g.input(40, 8)), device=matrix_device)

    def inputs(random):
        a, b = small(random, 9, 40), small(random, 40, 8)
        return [a.astype(np.float16), b.astype(np.float16), a * 4097, b]

    check_calls(runner, inputs, lambda a, b, c, d: [a @ b, c @ d])
    assert sorted(isinstance(tile, MatrixTile) for tile in kernels.taken(runner)) == [False, True]


def test_batches_and_int4_weights_at_live_sizes(matrix_device, kernels):
    g = Sketch()
    rows, depth = sym.symbol("rows", 5, 200, 20), sym.symbol("depth", 1, 200, 20)
    weight, values = int4_weight(g, np.random.default_rng(1), 37, 96)
    x, a, b = g.input(rows, 96), g.input(3, rows, depth), g.input(3, depth, rows)
    runner = runner_for(g, g("linear", x, weight), g("bmm", a, b), device=matrix_device, precision="f16")
    for m, k in ((5, 1), (67, 33), (16, 130)):
        check_calls(
            runner,
            lambda r, m=m, k=k: [small(r, m, 96), small(r, 3, m, k), small(r, 3, k, m)],
            lambda x, a, b: [x @ values.T, a @ b],
        )
        assert all(isinstance(tile, MatrixTile) for tile in kernels.taken(runner, rows=m, depth=k))


def test_an_infinity_stays_in_its_row_and_column(matrix_device):
    """Padding along k must be zero on both sides, and rows that repeat past an edge must be dropped."""
    g = Sketch()
    runner = runner_for(g, g("mm", g.input(9, 21), g.input(21, 10)), device=matrix_device, precision="f16")

    def inputs(random):
        a, b = small(random, 9, 21), small(random, 21, 10)
        a[8, 20] = np.inf
        a[random.integers(8), 0] = b[20, 9] = np.nan
        return [a, b]

    with np.errstate(invalid="ignore"):
        check_calls(runner, inputs, lambda a, b: [(a[:, :, None] * b).sum(1)])


@pytest.mark.parametrize("sizes", [SMALL[0], SMALL[2]], ids=str)
def test_float16_sums_move_to_float32_and_survive_an_overflow(sizes, matrix_device, force, kernels):
    target, shape = with_half_sums(matrix_device)
    force(tile := small_tile(shape, sizes))
    rows, depth, columns = 35, 2200, 22
    g = Sketch()
    product = g("mm", g.input(rows, depth), g.input(depth, columns))
    runner = runner_for(g, product, device=matrix_device, target=target, precision="f16")
    # Float16 cannot count past 2,048 in ones.
    ones = [np.ones((rows, depth), "f"), np.ones((depth, columns), "f")]
    ones[0][:, 0] = 2
    np.testing.assert_array_equal(*runner.run(ones), depth + 1)
    a, b = overflowing(np.random.default_rng(0), rows, depth, columns)
    check_sums(*runner.run([a, b]), a, b)
    assert kernels.taken(runner) == {tile}


@pytest.mark.parametrize(
    ("group", "columns", "depth", "split_k"), [(32, 70, 96, 1), (128, 37, 384, 2), (160, 40, 160, 1)]
)
def test_codes_of_rows_times_weights_in_groups(group, columns, depth, split_k, matrix_device, force, kernels):
    random = np.random.default_rng(1)
    codes = random.integers(-128, 128, (columns, depth), np.int8)
    scales = 2.0 ** random.integers(-1, 2, (columns, depth // group)).astype("f")
    shape = best_shape(matrix_device.target.matrices, "i8")
    (tile,) = matrix_tiles.fitting(matrix_device.target, shape, 64 if group == 128 else 32)
    force(tile := replace(tile, split_k=split_k))
    g = Sketch()
    rows = sym.symbol("rows", 1, 200, 20)
    dequantize = "torchao.dequantize_affine.default"
    x = g(
        dequantize, g.input(rows, depth, dtype=I8), [1, depth], g.input(rows, 1), g.input(rows, 1, dtype=I8)
    )
    weight = g(dequantize, g.constant(codes), [1, group], g.constant(scales))
    runner = runner_for(g, g("linear", x, weight), device=matrix_device)
    for m in (1, 5, 67):
        check_calls(
            runner,
            lambda r, m=m: [
                r.integers(-128, 128, (m, depth), np.int8),
                2.0 ** r.integers(-3, 3, (m, 1)).astype("f"),
                r.integers(-128, 128, (m, 1), np.int8),
            ],
            lambda x, scale, zero: [(x.astype("d") - zero) * scale @ (codes * scales.repeat(group, 1)).T],
        )
    assert kernels.taken(runner, rows=67) == {tile}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_other_units_get_tiles_that_fit(shape):
    target = replace(GPU, dawn=True, matrices=(shape,), max_workgroup_bytes=32 << 10)
    for rows, columns in itertools.product((5, 197, 4096), (16, 3072)):
        g = Sketch()
        g.graph.precision = "f16"
        plan = g.plan(g("linear", g.input(rows, 768), g.weight(columns, 768)), target=target)
        assert "matrices" in live(plan)[0].label


def test_units_that_no_tile_fits_are_left_alone():
    g = Sketch()
    g.graph.precision = "f16"
    target = replace(GPU, dawn=True, matrices=(MatrixShape("f16", "f32", 512, 512, 16, 32),))
    plan = g.plan(g("linear", g.input(64, 64), g.weight(64, 64)), target=target)
    assert [step.label.startswith("matmul f16") and "matrices" not in step.label for step in live(plan)] == [
        True
    ]
