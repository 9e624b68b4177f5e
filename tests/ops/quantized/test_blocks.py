"""GGUF's block formats, against `gguf`'s own dequantization."""

import gguf
import numpy as np
import pytest

from etwgpu.ir import sym
from etwgpu.llm.export import blocks
from etwgpu.llm.export.ggml import FORMATS
from etwgpu.testing.tolerance import relative_error
from tests.gguf_files import kind, random_rows
from tests.graphs import I64, Sketch
from tests.shaders.running import runner_for


def weight(sketch, name, raw):
    format = FORMATS[name]
    planes = blocks.planes(format.read(raw.reshape(-1, raw.shape[-1])), format.scheme.bits)
    constants = [
        x if x is None else sketch.constant(x.reshape(*raw.shape[:-1], *x.shape[1:])) for x in planes
    ]
    return sketch("etwgpu.dequantize_blocks.default", *constants, *format.scheme)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_exactly_the_values_of_gguf(name):
    # Some scales are subnormal in float16.
    raw = random_rows(name, (96, 768), low=1e-30, high=1e30)
    expected = gguf.dequantize(raw, kind(name))
    sketch = Sketch()
    run = sketch.load(sketch("embedding", weight(sketch, name, raw), sketch.input(48, dtype=I64)))
    for rows in np.random.default_rng(0).permutation(96).reshape(2, 48):
        np.testing.assert_array_equal(run(rows)[0], expected[rows])


@pytest.mark.parametrize("name", FORMATS)
def test_a_linear_layer_at_each_number_of_rows(name):
    raw = random_rows(name, (72, 768))
    expected = gguf.dequantize(raw, kind(name))
    sketch = Sketch()
    run = sketch.load(
        sketch("linear", sketch.input(sym.symbol("n", 1, 80, 64), 768), weight(sketch, name, raw))
    )
    for rows in (1, 3, 70):
        x = np.random.default_rng(rows).standard_normal((rows, 768), np.float32)
        assert relative_error(run(x)[0], x @ expected.T) < 1e-5


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_with_chosen_experts(name):
    raw = random_rows(name, (6, 40, 512))
    expected = gguf.dequantize(raw, kind(name))
    sketch, count = Sketch(), sym.symbol("n", 1, 64, 8)
    chosen = sketch("index.Tensor", weight(sketch, name, raw), [sketch.input(count, dtype=I64)])
    run = sketch.load(sketch("bmm", chosen, sketch.input(count, 512, 1)))
    random = np.random.default_rng(0)
    for rows in (2, 50):
        experts, x = random.integers(6, size=rows), random.standard_normal((rows, 512, 1), np.float32)
        assert relative_error(run(experts, x)[0], expected[experts] @ x) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_linear_layer_on_matrix_units(name, matrix_device):
    raw = random_rows(name, (136, 768))
    expected = gguf.dequantize(raw, kind(name))
    sketch = Sketch()
    x = sketch.input(sym.symbol("n", 1, 200, 128), 768)
    product = sketch("linear", x, weight(sketch, name, raw))
    runner = runner_for(sketch, product, device=matrix_device, precision="f16")
    for rows in (1, 17, 150):
        x = np.random.default_rng(rows).standard_normal((rows, 768), np.float32)
        assert relative_error(runner.run([x])[0], x @ expected.T) < 2e-3
