import itertools
from dataclasses import replace

import numpy as np
import pytest

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.shaders.kernels.matmul import tiles
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.routine import PACKED_DOT, SHADER_F16
from tests.graphs import Sketch
from tests.shaders.running import check_calls, int4_weight, runner_for, small

# Whether each operand is k-major.
LAYOUTS = list(itertools.product((True, False), repeat=2))
# The columns, and the split. The epilogue takes four columns at once only if they divide by four.
ENDINGS = [(136, 1), (70, 1), (136, 3), (70, 2)]


def variants(table, precision, layouts):
    """Every layout and ending of every tile. A quick run takes one for each tile, and so all in turn."""
    for n, tile in enumerate(table):
        for (i, layout), (j, ending) in itertools.product(enumerate(layouts), enumerate(ENDINGS)):
            quick = (i, j) == ((n + n // 4) % len(layouts), n % len(ENDINGS))
            name = f"{precision}-{tile}-{layout}-{ending}"
            yield pytest.param(
                tile, precision, layout, ending, id=name, marks=() if quick else pytest.mark.slow
            )


def check_layer(layout, columns, precision="f32", rows=131, depth=300, **options):
    """`relu(a @ b + bias)`, with ragged edges all round."""
    a_k_major, b_k_major = layout
    shapes = [
        (rows, depth) if a_k_major else (depth, rows),
        (columns, depth) if b_k_major else (depth, columns),
    ]
    g = Sketch()
    a, b, bias = g.input(*shapes[0]), g.input(*shapes[1]), g.input(columns)
    a = a if a_k_major else g("permute_copy", a, [1, 0])
    b = g("permute_copy", b, [1, 0]) if b_k_major else b
    runner = runner_for(g, g("relu", g("add.Tensor", g("mm", a, b), bias)), precision=precision, **options)
    check_calls(
        runner,
        lambda random: [small(random, *shape) for shape in (*shapes, (columns,))],
        lambda a, b, bias: [np.maximum((a if a_k_major else a.T) @ (b.T if b_k_major else b) + bias, 0)],
    )
    return runner


@pytest.mark.parametrize(
    ("tile", "precision", "layout", "ending"),
    [*variants(tiles._WORDS, "f32", LAYOUTS), *variants(tiles._HALVES, "f16", LAYOUTS[:2])],
)
def test_every_tile_with_a_fused_epilogue(tile, precision, layout, ending, force_tile, kernels):
    columns, split_k = ending
    force_tile(replace(tile, split_k=split_k))
    # A float16 sum of this depth moves to float32 more than once.
    runner = check_layer(layout, columns, precision, depth=1100 if precision == "f16" else 300)
    assert kernels.taken(runner) == {replace(tile, split_k=split_k)}
    assert runner.dispatches == (1 if split_k == 1 else 2)
    assert (SHADER_F16 in kernels[0].features) == (precision == "f16" and runner.target.f16)


@pytest.mark.parametrize(("layout", "ending"), list(zip(LAYOUTS, ENDINGS)), ids=str)
def test_the_tile_without_a_stage(layout, ending, force_tile, kernels):
    columns, split_k = ending
    force_tile(tile := replace(tiles._SWIFTSHADER, split_k=split_k))
    runner = check_layer(layout, columns)
    assert kernels.taken(runner) == {tile} and not kernels[0].routine.has_barriers


@pytest.mark.parametrize(
    "tile",
    [pytest.param(tile, marks=() if tile.n == 32 else pytest.mark.slow) for tile in tiles._WORDS],
    ids=str,
)
def test_packed_bytes(tile, force_tile, kernels):
    force_tile(tile)
    g = Sketch()
    codes = g.input(131, 301, dtype=DType.int8), g.input(70, 301, dtype=DType.int8)
    dequantize = "quantized_decomposed.dequantize_per_tensor.default"
    runner = runner_for(g, g("linear", *(g(dequantize, x, 0.5, 0, -128, 127, DType.int8) for x in codes)))
    check_calls(
        runner,
        lambda random: [random.integers(-128, 128, shape, np.int8) for shape in ((131, 301), (70, 301))],
        lambda a, b: [a.astype(np.int32) @ b.T.astype(np.int32) / 4],
    )
    assert kernels.taken(runner) == {tile}
    assert (PACKED_DOT in kernels[0].routine.extensions) == runner.target.packed_dot


def test_each_row_count_takes_one_route(kernels):
    g = Sketch()
    x, weight = g.input(sym.symbol("rows", 1, 2000, 20), 65), g.input(256, 65)
    runner = runner_for(g, g("linear", x, weight), target={"software": False})
    routes = []
    for rows in (4, 5, 1, 2000, 28, 29, 57, 113, 226, 227, 452, 453, 905, 906):
        check_calls(
            runner, lambda r, m=rows: [small(r, m, 65), small(r, 256, 65)], lambda x, weight: [x @ weight.T]
        )
        (route,) = kernels.taken(runner, rows=rows)
        assert isinstance(route, Tile) == (rows > 4)
        routes.append(route)
    assert set(routes) == {choice.taken for kernel in kernels for choice in kernel.choices}
    assert len(set(routes)) >= 3


def overflowing(random, rows, depth, columns):
    """Most sums are small. The others overflow float16 in each way, and all are exact in float32."""
    a, b = small(random, rows, depth), small(random, depth, columns)
    chosen = random.permutation(rows)[:3]
    steady, sudden, cancelling = random.permutation(columns)[:3]
    a[chosen] = 20
    b[:, steady] = 20
    # One product overflows, near the end.
    a[chosen[-1], -2] = b[-2, sudden] = 300
    # Infinities of both signs meet, though the sum is small.
    a[chosen[0], :2] = 512
    b[:2, cancelling] = 512, -512
    return [a, b]


def check_sums(result, a, b):
    """Sums that stay in float16 may round, relative to the size of their terms."""
    assert np.isfinite(result).all()
    assert (np.abs(result - a @ b) <= 1e-2 * (np.abs(a) @ np.abs(b))).all()
    assert (a @ b).max() > 8 * 65_504


@pytest.mark.parametrize(
    "tile",
    [
        Tile(32, 32, 16, unroll=False),
        Tile(32, 32, 32, sliced_k=4, split_k=2),
        Tile(64, 64, 16, 8, 8, transposed_stage=True),
        *(pytest.param(tile, marks=pytest.mark.slow) for tile in tiles._HALVES),
    ],
    ids=str,
)
def test_a_sum_that_fits_float32_does_not_overflow_in_float16(tile, force_tile, kernels):
    force_tile(tile)
    rows, depth, columns = 131, 2200, 70
    g = Sketch()
    runner = runner_for(g, g("mm", g.input(rows, depth), g.input(depth, columns)), precision="f16")
    random = np.random.default_rng(0)
    for _ in range(2):
        a, b = overflowing(random, rows, depth, columns)
        check_sums(*runner.run([a, b]), a, b)
    # Every product overflows, so every sum is taken again, and is exact.
    a, b = (256 * (2 * random.integers(0, 2, shape) - 1).astype("f") for shape in (a.shape, b.shape))
    np.testing.assert_array_equal(*runner.run([a, b]), a @ b)
    assert kernels.taken(runner) == {tile}


def test_no_route_overflows_at_any_depth(each_driver):
    """The deepest would outlast the loops of a software driver, if one thread took it."""
    rows, depth = sym.symbol("rows", 1, 64, 8), sym.symbol("depth", 1, None, 64)
    g = Sketch()
    runner = runner_for(g, g("mm", g.input(rows, depth), g.input(depth, 8)), precision="f16")
    random = np.random.default_rng(0)
    for m, k in ((8, 64), (1, 513), (5, 1), (4, 40_000), (9, 40_000)):
        a, b = (256 * (2 * random.integers(0, 2, shape) - 1).astype("f") for shape in ((m, k), (k, 8)))
        np.testing.assert_array_equal(*runner.run([a, b]), a @ b)


def test_an_overflow_is_mended_in_batches_and_behind_quantized_weights(each_driver):
    g = Sketch()
    weight, values = int4_weight(g, np.random.default_rng(1), 36, 256)
    x, y = g.input(3, 9, 256), g.input(3, 256, 5)
    runner = runner_for(g, g("linear", x, weight), g("bmm", x, y), precision="f16")
    check_calls(
        runner,
        lambda random: [small(random, 3, 9, 256) * 2**15, small(random, 3, 256, 5) * 4],
        lambda x, y: [x @ values.T, x @ y],
    )


def test_infinite_operands_stay_infinite_in_float16(each_driver):
    g = Sketch()
    operands = g.input(9, 40, dtype=DType.float16), g.input(40, 8, dtype=DType.float16)
    runner = runner_for(g, g("mm", *operands), precision="f16")

    def inputs(random):
        a, b = small(random, 9, 40, dtype=np.float16), small(random, 40, 8, dtype=np.float16)
        a[random.permutation(9)[:3], [3, 17, 39]] = np.inf, -np.inf, np.nan
        return [a, b]

    with np.errstate(invalid="ignore"):
        check_calls(runner, inputs, lambda a, b: [(a[:, :, None] * b).sum(1)])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sliced_k": 5}, "cannot share 4 quads among 5 slices"),
        ({"k": 18}, "in fours"),
        ({"m": 36, "tm": 8}, "does not divide among its threads"),
        ({"n": 48}, "does not divide among its threads"),
        ({"m": 128, "n": 128}, "more than 256 threads"),
        ({"transposed_stage": True}, "whole blocks"),
        ({"staged": False}, "has no stage"),
        ({"split_k": 0}, "below 1"),
    ],
    ids=str,
)
def test_a_tile_that_would_give_wrong_sums_cannot_be_made(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(Tile(32, 32, 16), **fields)
