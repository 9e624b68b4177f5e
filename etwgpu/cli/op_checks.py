"""Small graphs that cover each kind of kernel, with NumPy's answers. They need no torch and no file."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.testing.tolerance import relative_error

Array: TypeAlias = NDArray[Any]
Draw: TypeAlias = Callable[[np.random.Generator], Array]
# Adds a node, given the name of an op and its arguments.
Op: TypeAlias = Callable[..., Ref]


class Check(NamedTuple):
    """`build` takes an `Op` and the inputs. `expected` takes the inputs, with floats as float64."""

    inputs: Sequence[Draw]
    build: Callable[..., Ref]
    expected: Callable[..., Array]
    precision: str = "f32"

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.precision == "f32" else 1e-2

    def draw(self, seed: int) -> list[Array]:
        random = np.random.default_rng(seed)
        return [draw(random) for draw in self.inputs]

    def runner(self, device: Device) -> GraphRunner:
        kinds = [TensorType(DType[x.dtype.name], x.shape) for x in self.draw(0)]
        graph = Graph([InputSpec(n, f"x{n}", kind) for n, kind in enumerate(kinds)], precision=self.precision)

        def op(name: str, *args: Any) -> Ref:
            number = len(kinds) + len(graph.nodes)
            graph.nodes.append(Node(name if name.count(".") == 2 else f"aten.{name}", args, {}, (number,)))
            return Ref(number)

        graph.outputs = [self.build(op, *map(Ref, range(len(kinds))))]
        return GraphRunner(graph, WeightStore(device, dict[str, memoryview]().__getitem__))

    def error(self, runner: GraphRunner, seed: int) -> float:
        inputs = self.draw(seed)
        (got,) = runner.run(inputs)
        expected = self.expected(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
        if expected.dtype.kind != "f":
            return 0.0 if np.array_equal(np.asarray(got), expected) else math.inf
        return relative_error(np.asarray(got), expected)


def floats(*shape: int) -> Draw:
    return lambda random: random.standard_normal(shape, np.float32)


def integers(low: int, high: int, *shape: int, dtype: Any = np.int64) -> Draw:
    return lambda random: random.integers(low, high, shape, dtype)


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def product(m: int, n: int, k: int, precision: str) -> Check:
    return Check([floats(m, k), floats(n, k)], _linear, lambda x, w: x @ w.T, precision)


def _linear(op: Op, x: Ref, weight: Ref) -> Ref:
    return op("linear.default", x, weight)


def _int4_product(rows: int, precision: str) -> Check:
    def build(op: Op, x: Ref, packed: Ref, scales: Ref) -> Ref:
        codes = op("etwgpu.unpack_int4.default", packed, [96, 512])
        return _linear(op, x, op("torchao.dequantize_affine.default", codes, [1, 32], scales))

    def expected(x: Array, packed: Array, scales: Array) -> Array:
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(96, 512)
        return np.asarray(x @ ((codes - 8.0) * scales.repeat(32, 1)).T)

    inputs = [floats(rows, 512), integers(0, 256, 96, 256, dtype=np.uint8), floats(96, 16)]
    return Check(inputs, build, expected, precision)


def _int8_product(op: Op, *operands: Ref) -> Ref:
    dequantize = "quantized_decomposed.dequantize_per_tensor.default"
    return _linear(op, *(op(dequantize, codes, 1 / 8, 0, -128, 127, DType.int8) for codes in operands))


def _attention(queries: int, precision: str) -> Check:
    return Check(
        [floats(1, 4, queries, 64), floats(1, 4, 300, 64), floats(1, 4, 300, 64)],
        lambda op, q, k, v: op("scaled_dot_product_attention.default", q, k, v),
        lambda q, k, v: _softmax(q @ k.swapaxes(2, 3) / 8) @ v,
        precision,
    )


def _convolution(precision: str) -> Check:
    def expected(x: Array, filters: Array) -> Array:
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
        return np.asarray(np.einsum("nchwij,ocij->nohw", windows, filters))

    return Check(
        [floats(2, 16, 19, 21), floats(24, 16, 3, 3)],
        lambda op, x, w: op("convolution.default", x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        expected,
        precision,
    )


def _masked(op: Op, scores: Ref, mask: Ref) -> Ref:
    bias = op("mul.Tensor", op("rsub.Scalar", mask, 1.0), -1e9)
    return op("_softmax.default", op("add.Tensor", scores, bias), 1, False)


def _added_at(x: Array, index: Array, values: Array) -> Array:
    np.add.at(x, index, values)
    return x


def _function(name: str, expected: Callable[[Array], Array]) -> Check:
    return Check([floats(7, 333)], lambda op, x: op(f"{name}.default", x), expected)


def _heavy_checks(precision: str) -> dict[str, Check]:
    return {
        f"product, {precision}": product(515, 260, 392, precision),
        f"product of one row, {precision}": product(1, 260, 2048, precision),
        f"int4 product, {precision}": _int4_product(70, precision),
        f"int4 product of one row, {precision}": _int4_product(1, precision),
        f"convolution, {precision}": _convolution(precision),
        f"attention, {precision}": _attention(130, precision),
        f"attention of one query, {precision}": _attention(1, precision),
    }


SELF_TEST = Check(
    [floats(65, 33), floats(33, 129)],
    lambda op, a, b: op("_softmax.default", op("mm.default", a, b), 1, False),
    lambda a, b: _softmax(a @ b),
)
_BYTES = functools.partial(integers, -128, 128, dtype=np.int8)
CHECKS = {
    "exp": _function("exp", np.exp),
    "sin": _function("sin", np.sin),
    "tanh": _function("tanh", np.tanh),
    "erf": _function("erf", np.vectorize(math.erf)),
    "NaN": Check([floats(999)], lambda op, x: op("isnan.default", op("sqrt.default", x)), lambda x: x < 0),
    "int64 product": Check(
        [integers(-(2**62), 2**62, 999)] * 2, lambda op, a, b: op("mul.Tensor", a, b), np.multiply
    ),
    "remainder": Check(
        [integers(-99, 99, 999, dtype=np.int32)], lambda op, x: op("remainder.Scalar", x, 7), lambda x: x % 7
    ),
    "row sum": Check([floats(37, 5000)], lambda op, x: op("sum.dim_IntList", x, [1]), lambda x: x.sum(1)),
    "column sum": Check([floats(5000, 37)], lambda op, x: op("sum.dim_IntList", x, [0]), lambda x: x.sum(0)),
    "argmax": Check([floats(5, 9000)], lambda op, x: op("argmax.default", x, 1), lambda x: x.argmax(1)),
    "cumsum": Check([floats(3, 9000)], lambda op, x: op("cumsum.default", x, 1), lambda x: x.cumsum(1)),
    "softmax under a mask": Check(
        [floats(9, 200), lambda random: random.integers(0, 2, (9, 200)).astype(np.float32)],
        _masked,
        lambda scores, mask: _softmax(scores + (1 - mask) * -1e9),
    ),
    "gather": Check(
        [floats(50, 24), integers(0, 50, 300)],
        lambda op, x, i: op("embedding.default", x, i),
        lambda x, i: x[i],
    ),
    "scatter": Check(
        [floats(50), integers(0, 50, 900), floats(900)],
        lambda op, x, index, values: op("scatter_add.default", x, 0, index, values),
        _added_at,
    ),
    "int8 product": Check(
        [_BYTES(200, 256), _BYTES(136, 256)], _int8_product, lambda a, b: (a / 8) @ (b / 8).T
    ),
    **_heavy_checks("f32"),
    **_heavy_checks("f16"),
}
