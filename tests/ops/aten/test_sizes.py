"""Arithmetic on sizes and integer arguments, against Python's own."""

import math

import numpy as np
import pytest

from etwgpu import InputError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from tests.graphs import I64, Sketch

N = sym.symbol("n", 1, None, 9)


def test_sizes_through_floats_round_as_in_python():
    g = Sketch()
    x, op = g.input(N), g.operator
    n = g("sym_size.int", x, 0)
    scaled = op("mul", op("sym_float", n), 0.7)
    sizes = [op(name, scaled) for name in ("trunc", "ceil", "round")]
    sizes += [op("mul", op("ceil", op("truediv", n, 4)), 4), op("floor", op("_sym_sqrt", n))]
    sizes += [op("sym_ite", op("gt", op("pow", n, -1), 0.1), 1, 2)]
    run = g.load(*(g("full", [size], 1.0) for size in sizes), g("div.Tensor", x, op("pow", n, 0.5)))
    for n in (10, 1, 90, 5, 170, 49, 10):
        *filled, quotient = run(np.ones(n, np.float32))
        scaled = n * 0.7
        expected = [int(scaled), math.ceil(scaled), round(scaled), math.ceil(n / 4) * 4, math.isqrt(n)]
        assert [len(result) for result in filled] == [*expected, 1 if n**-1 > 0.1 else 2]
        np.testing.assert_allclose(quotient, np.float32(1) / np.float32(n**0.5), rtol=2e-7)


def test_a_float_from_sizes_is_not_rounded_to_the_half_that_it_meets():
    g = Sketch()
    x = g.input(N, dtype=DType.float16)
    run = g.load(g("mul.Tensor", x, g.operator("mul", g("sym_size.int", x, 0), 1e5)))
    for n in (2, 5, 2):
        x = np.full(n, 0.01, np.float16)
        np.testing.assert_array_equal(
            run(x)[0], (x.astype(np.float32) * np.float32(n * 1e5)).astype(np.float16)
        )


def test_integer_arguments_and_items_keep_all_64_bits():
    g = Sketch()
    x, k, boxed = g.input(2, dtype=I64), g.integer(), g.input(dtype=I64)
    item = g.operator("sub", g("_local_scalar_dense", boxed), 4)
    run = g.load(
        g("add.Tensor", x, k),
        g("lt.Scalar", x, k),
        g("full", [1], k, dtype=DType.float32),
        g("arange.start_step", item, g.operator("add", item, 3)),
    )
    for k in (7, 1_700_000_000_000, -(2**31) - 1, 2**31, 2**63 - 1, -(2**63) + 4, 7):
        x = np.array([0, -1 if k > 0 else 1])
        total, less, as_float, counted = run(x, k, np.array(k))
        assert total.tolist() == [k, k + int(x[1])] and less.tolist() == (x < k).tolist()
        assert as_float[0] == np.float32(k) and counted.tolist() == [k - 4, k - 3, k - 2]


def test_a_product_of_sizes_divides_exactly_beyond_64_bits():
    g = Sketch()
    x = g.input(N)
    run = g.load(g("div.Tensor", x, g.operator("pow", g("sym_size.int", x, 0), 7)))
    for n in (3, 3000, 3):
        np.testing.assert_allclose(run(np.ones(n, np.float32))[0], 1 / float(n**7), rtol=2e-7)


def test_a_squeezed_dynamic_dimension_goes_when_it_is_one():
    g = Sketch()
    pooled = g("squeeze_copy.dims", g.input(N, 4, 1), [0, 1, 2])
    weight, bias = np.arange(12, dtype=np.float32).reshape(3, 4), np.ones(3, np.float32)
    scores = g("add.Tensor", g("linear", g("relu", pooled), g.constant(weight)), g.constant(bias))
    run = g.load(scores, g("view_copy", pooled, [-1, 2]), g("sum.dim_IntList", pooled, []))
    for n in (3, 1, 2, 1):
        x = np.random.default_rng(n).integers(-3, 9, (n, 4, 1)).astype(np.float32)
        expected = [np.maximum(x.squeeze(), 0) @ weight.T + bias, x.reshape(-1, 2), x.sum()]
        for result, value in zip(run(x), expected, strict=True):
            np.testing.assert_array_equal(result, value, strict=True)


@pytest.mark.parametrize(("op", "args"), [("cumsum", [0]), ("flip", [[0]]), ("unsqueeze_copy", [1])])
def test_an_op_that_would_see_another_rank_refuses_the_call(op, args):
    g = Sketch()
    run = g.load(g(op, g("squeeze_copy.dims", g.input(N, 4), [0]), *args))
    assert run(np.ones((2, 4), np.float32))[0].size == 8
    with pytest.raises(InputError, match="eager squeezes it away"):
        run(np.ones((1, 4), np.float32))


def test_an_index_beyond_int32_is_exact_where_the_host_can_help_and_else_refused():
    g = Sketch()
    x, stride = g.input(N), g.integer(1)
    table = g("view_copy", g("sub.Tensor", g("unsqueeze_copy", x, 1), g("mul.Scalar", x, 2)), [-1])
    run = g.load(g("slice_copy.Tensor", table, 0, -2), g("slice_copy.Tensor", table, 0, 0, None, stride))
    for n in (5, 40_000, 5):
        x = np.arange(n, dtype=np.float32)
        last, spread = run(x, n * n // 3)
        flat = np.arange(0, n * n, n * n // 3)
        assert last.tolist() == (x[-1] - 2 * x[-2:]).tolist()
        assert spread.tolist() == (x[flat // n] - 2 * x[flat % n]).tolist()
    x = np.arange(70_000, dtype=np.float32)
    with pytest.raises(InputError, match="index arithmetic"):
        run(x, 2**30)
    assert g.load(g.graph.outputs[0])(x, 1)[0].tolist() == (x[-1] - 2 * x[-2:]).tolist()


def test_an_integer_argument_beyond_int32_is_refused_as_a_position():
    g = Sketch()
    run = g.load(g("tril", g.input(5, 5), g.integer()))
    assert run(np.ones((5, 5), np.float32), -4)[0].sum() == 1
    with pytest.raises(InputError, match="index arithmetic"):
        run(np.ones((5, 5), np.float32), 2**32 - 1)
