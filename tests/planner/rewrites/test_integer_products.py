"""Products of dequantized bytes are summed in integers."""

import numpy as np
import pytest

from etwgpu import ops
from etwgpu.ir.dtype import DType
from etwgpu.ir.primitives import Matmul
from etwgpu.planner.rewrites.integer_products import multiply_integers
from tests.graphs import Sketch

DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"


def sums(g, result):
    g.graph.outputs = [result]
    tensors = multiply_integers(ops.lower(g.graph, g.data.__getitem__)).tensors()
    return [x.dtype for x in tensors if isinstance(x, Matmul)]


@pytest.mark.parametrize(("weight_zero", "dtype"), [(0, DType.int32), (3, DType.float32)])
def test_the_weights_zero_must_be_zero(weight_zero, dtype):
    g = Sketch()
    x = g(DEQUANTIZE, g.input(4, 8, dtype=DType.uint8), 0.5, 120)
    weight = g(DEQUANTIZE, g.weight(6, 8, dtype=DType.int8), 1.0, weight_zero)
    assert sums(g, g("mm", x, g("permute_copy", weight, [1, 0]))) == [dtype]


def test_scales_that_vary_along_the_sum_stay_in_floats():
    g = Sketch()
    x = g(DEQUANTIZE, g.input(4, 64, dtype=DType.int8), 0.5, 0)
    weight = g(
        "torchao.dequantize_affine.default", g.weight(6, 64, dtype=DType.int8), [1, 32], g.weight(6, 2)
    )
    assert sums(g, g("linear", x, weight)) == [DType.float32]


@pytest.mark.parametrize("groups", [1, 8])
def test_a_padded_convolution_is_exact_where_floats_would_round(groups):
    rng, g = np.random.default_rng(0), Sketch()
    codes = rng.integers(-128, 128, (8, 8 // groups, 3), np.int8)
    x = g(DEQUANTIZE, g.input(1, 8, 20, dtype=DType.uint8), 0.1, 7)
    run = g.load(
        g("convolution", x, g(DEQUANTIZE, g.constant(codes), 0.3, 0), None, [1], [1], [1], False, [0], groups)
    )
    for _ in range(3):
        x = rng.integers(0, 256, (1, 8, 20), np.uint8)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0] - np.int64(7), [(0, 0), (1, 1)]), 3, 1)
        total = np.einsum("cxt,fct->fx" if groups == 1 else "fxt,fct->fx", windows, codes)
        expected = total.astype(np.float32) * (np.float32(0.1) * np.float32(0.3))
        np.testing.assert_array_equal(run(x)[0][0], expected)


@pytest.mark.parametrize("weight_zero", [0, 3])
def test_an_image_keeps_its_bytes_when_its_pixels_are_packed(weight_zero):
    rng, g = np.random.default_rng(0), Sketch()
    codes = rng.integers(-128, 128, (8, 3, 11), np.int8)
    x = g(DEQUANTIZE, g.input(1, 3, 20, dtype=DType.uint8), 0.5, 7)
    weight = g(DEQUANTIZE, g.constant(codes), 0.25, weight_zero)
    result = g("convolution", x, weight, None, [1], [5], [1], False, [0], 1)
    assert sums(g, result) == [DType.float32 if weight_zero else DType.int32]
    run = g.load(result)
    for _ in range(3):
        x = rng.integers(0, 256, (1, 3, 20), np.uint8)
        padded = np.pad(x[0] - np.int64(7), [(0, 0), (5, 5)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, 11, 1)
        total = np.einsum("cxt,fct->fx", windows, codes - np.int64(weight_zero))
        np.testing.assert_array_equal(run(x)[0][0], total / 8)
