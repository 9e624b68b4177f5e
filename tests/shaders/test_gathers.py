"""A gather that feeds a product or attention is read in place, at the speed of a plain operand."""

from dataclasses import replace

import numpy as np
import pytest

from etwgpu.errors import InputError
from etwgpu.ir.dtype import DType
from etwgpu.ir.tensor import build
from etwgpu.ops import registry
from etwgpu.shaders.kernels.matmul.gemv import GemvConfig
from tests.graphs import F32, GPU, I64, Sketch
from tests.shaders.running import check_calls, int4_weight, runner_for, small

EXPERTS, CHOSEN, COLUMNS, DEPTH = 6, 3, 40, 256


def int8_weight(g, random, rows, depth):
    codes = random.integers(-8, 8, (rows, depth), np.int8)
    scales = 2.0 ** random.integers(-1, 2, (rows, 1)).astype(np.float32)
    return g(
        "torchao.dequantize_affine.default", g.constant(codes), [1, depth], g.constant(scales)
    ), codes * scales


def experts(weight, rows):
    g = Sketch()
    table, values = weight(g, np.random.default_rng(1), EXPERTS * COLUMNS, DEPTH)
    x, ids = g.input(CHOSEN, rows, DEPTH), g.input(CHOSEN, dtype=I64)
    chosen = g("index.Tensor", g("view_copy", table, [EXPERTS, COLUMNS, DEPTH]), [ids])
    return g, g("bmm", x, g("permute_copy", chosen, [0, 2, 1])), values.reshape(EXPERTS, COLUMNS, DEPTH)


@pytest.mark.parametrize(("rows", "precision"), [(1, "f32"), (9, "f32"), (9, "f16")])
@pytest.mark.parametrize("weight", [int4_weight, int8_weight])
def test_products_with_chosen_experts(weight, rows, precision, kernels):
    g, result, values = experts(weight, rows)
    runner = runner_for(g, result, precision=precision)
    x = np.ones((CHOSEN, rows, DEPTH), np.float32)
    with pytest.raises(InputError, match=rf"\b17\b.*\b{EXPERTS}\b"):
        runner.run([x, np.array([0, 17, 1])])
    check_calls(
        runner,
        lambda random: [small(random, *x.shape), random.integers(-EXPERTS, EXPERTS, CHOSEN)],
        lambda x, ids: [x @ values[ids].swapaxes(1, 2)],
    )
    (product,) = kernels.that_ran(runner)
    # It binds the codes of all the experts.
    codes = [storage.nbytes for storage in product.storages if storage.dtype not in (F32, DType.float16)]
    assert values.size // (2 if weight is int4_weight else 1) in codes


@pytest.mark.parametrize(("weight", "run"), [(int4_weight, 32), (int8_weight, 16)])
def test_a_gemv_knows_quantized_weights_behind_a_gather(weight, run, kernels):
    g, result, _ = experts(weight, 1)
    g.plan(result)
    (gemv,) = (kernel for kernel in kernels if kernel.choices)
    config = gemv.choices[0].taken
    assert isinstance(config, GemvConfig) and config.run == run
    # These convert one code at a time.
    assert not {"nibble_i32", "unpack_i8", "cast_i32_f32"} & set(gemv.routine.library_calls)


@pytest.mark.parametrize("rows", [1, 9])
def test_checked_gathers_run_without_the_compilers_bounds_checks(rows):
    g, result, _ = experts(int4_weight, rows)
    assert all(shader.trusted for shader in g.plan(result).shaders)
    assert not any(shader.trusted for shader in g.plan(result, target=replace(GPU, software=True)).shaders)


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_over_gathered_pages(queries, kernels):
    sequences, heads, pages, page, head = 2, 2, 11, 4, 16
    g = Sketch()
    q, table = g.input(sequences, heads, queries, head), g.input(sequences, 3, dtype=I64)
    pools = [g.input(pages, page, heads, head) for _ in "kv"]
    flat = [g("view_copy", g("index.Tensor", pool, [table]), [sequences, -1, heads, head]) for pool in pools]
    keys, values = (g("permute_copy", x, [0, 2, 1, 3]) for x in flat)
    runner = runner_for(g, g("scaled_dot_product_attention", q, keys, values))
    random = np.random.default_rng(0)
    for _ in range(3):
        q = random.standard_normal((sequences, heads, queries, head), np.float32)
        table = random.integers(0, pages, (sequences, 3))
        pools = random.standard_normal((2, pages, page, heads, head), np.float32)
        k, v = pools[:, table].reshape(2, sequences, -1, heads, head).swapaxes(2, 3)
        weights = np.exp(q @ k.swapaxes(2, 3) / head**0.5)
        expected = weights / weights.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(*runner.run([q, table, *pools]), expected, rtol=1e-5, atol=1e-5)
    (attention,) = kernels.that_ran(runner)
    assert sum(storage.shape == pools[0].shape for storage in attention.storages) == 2
    table[1, 2] = pages
    with pytest.raises(InputError, match=rf"\b{pages}\b"):
        runner.run([q, table, *pools])


def test_an_index_that_nothing_checked_stays_in_its_dimension(monkeypatch):
    """A lowering promises that it does. With bounds checks off, a broken promise must not reach memory."""

    def take(x, positions):
        return build((x.shape[0], *positions.shape), lambda row, i: x.at(row, positions.at(i)))

    monkeypatch.setitem(registry.LOWERINGS, "test.take.default", take)
    g = Sketch()
    runner = runner_for(g, g("test.take.default", g.input(3, 5), g.input(4, dtype=DType.int32)))
    check_calls(
        runner,
        lambda random: [random.random((3, 5), np.float32), random.permutation(np.int32([2, 5, -1, 2**30]))],
        lambda x, positions: [x[:, np.minimum(positions.view(np.uint32), 4)]],
    )
