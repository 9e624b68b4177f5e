from dataclasses import replace

import numpy as np

from etwgpu.plan.plan import Options
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore


def runner_for(sketch, *outputs, device=None, target=None, precision="f32", **options):
    """`target` has the fields in which the plan's target differs from the device's."""
    device = device or get_device()
    sketch.graph.outputs = list(outputs)
    sketch.graph.precision = precision
    store = WeightStore(device, sketch.data.__getitem__)
    return GraphRunner(sketch.graph, store, Options(**options), replace(device.target, **(target or {})))


def check_calls(runner, make_inputs, expected):
    """Calls with two sets of inputs and then the first again, and allows no error."""
    random = np.random.default_rng(0)
    first, second = make_inputs(random), make_inputs(random)
    for inputs in (first, second, first):
        for result, wanted in zip(runner.run(inputs), expected(*inputs), strict=True):
            np.testing.assert_array_equal(result, wanted)


def small(random, *shape, dtype=np.float32):
    """Terms of -1, 0 and 1 keep even a float16 sum exact."""
    return random.integers(-1, 2, shape).astype(dtype)


def int4_weight(sketch, random, rows, depth):
    """A dequantized weight with a scale for each 32 terms, and its values, with which sums are exact."""
    codes = random.integers(0, 16, (rows, depth), np.uint8)
    scales = 2.0 ** random.integers(-1, 2, (rows, depth // 32)).astype(np.float32)
    packed = sketch.constant(codes[:, ::2] | codes[:, 1::2] << 4)
    unpacked = sketch("etwgpu.unpack_int4.default", packed, [rows, depth])
    weight = sketch("torchao.dequantize_affine.default", unpacked, [1, 32], sketch.constant(scales))
    return weight, (codes.astype(np.float32) - 8) * scales.repeat(32, 1)
