"""The reference is always the quantized model in eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import etwgpu
from etwgpu import exporter
from etwgpu.plan.plan import Dispatch

ops = torch.ops.quantized_decomposed


def q(x, scale, zero):
    return ops.quantize_per_tensor(x, scale, zero, -128, 127, torch.int8)


def dq(x, scale, zero):
    return ops.dequantize_per_tensor(x, scale, zero, -128, 127, torch.int8)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.fixture(scope="module")
def vk():
    import executorch.backends.vulkan.custom_ops_lib  # noqa: F401

    return torch.ops.et_vk


SCALES = [
    (0.02, 0, 0.02, 0, 0.04, 0),
    (0.1, -128, 0.05, 127, 0.01, 3),
    (0.0123, 17, 0.0456, -40, 0.0789, -128),
    (0.3, 5, 0.7, -9, 0.2, 11),
    (1 / 3, 0, 1 / 7, 1, 2 / 21, 0),
    (0.003921569, -128, 0.003921569, -128, 0.007843138, -128),
]


def test_add_gives_eagers_byte_for_every_pair(check, vk):
    def model(a, b):
        plain = [q(dq(a, *s[:2]) + dq(b, *s[2:4]), *s[4:]) for s in SCALES]
        return plain, [vk.q8ta_add(a, b, *s, alpha) for s in SCALES for alpha in (1.0, 0.3)]

    every = torch.arange(-128, 128, dtype=torch.int8)
    check(model, every.repeat(256), every.repeat_interleave(256), exact=True)


def test_byte_ops_saturate_and_take_any_count(check, vk):
    def model(x):
        relu, shuffled = vk.q8ta_relu(x, 0.1, 3, 0.03, -20), vk.q8ta_pixel_shuffle(x, 0.1, 3, 1 / 0.07, 9, 3)
        return relu, shuffled, vk.q8ta_add(x, relu, *SCALES[1], 1.0), q(dq(x, 0.5, -7).relu(), 0.2, 100)

    runs = [codes(1, 9, *size) for size in [(1, 1), (1, 2), (3, 1), (7, 37)]]
    check(model, codes(1, 9, 2, 2), dynamic=[(2, 3)], runs=runs, exact=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(70, 33), (65, 70)),
        (lambda: nn.Linear(64, 250), (1, 64)),
        (lambda: nn.Conv2d(3, 9, 3, 2, 1), (2, 3, 21, 18)),
        (lambda: nn.Conv2d(16, 24, 1), (2, 16, 9, 7)),
        (lambda: nn.Conv2d(10, 10, 3, 1, 1, groups=10), (2, 10, 9, 7)),
        (lambda: nn.Conv2d(12, 18, 3, 1, 2, 2, groups=3), (2, 12, 9, 7)),
        (lambda: nn.ConvTranspose2d(8, 5, 3, 2, 1, 1), (2, 8, 9, 7)),
    ],
    ids=["linear", "one row", "image", "pointwise", "depthwise", "grouped", "transposed"],
)
def test_a_product_is_summed_in_integers_and_is_within_one_step(layer, shape, load_on_gpu):
    torch.manual_seed(0)
    layer = layer()
    axis = int(isinstance(layer, nn.ConvTranspose2d))
    weight, scales = codes(*layer.weight.shape), torch.rand(layer.weight.shape[axis]) * 1e-3 + 1e-3

    def model(x):
        real = ops.dequantize_per_channel(weight, scales, None, axis, -128, 127, torch.int8)
        return q(torch.func.functional_call(layer, {"weight": real}, dq(x, 0.02, -37)).relu(), 0.03, -100)

    program = load_on_gpu(model, first := codes(*shape))
    for x in (first, codes(*shape), first):
        steps = (program(x).int() - model(x).int()).abs()
        assert steps.max() <= 1 and steps.float().mean() <= 1e-3 and not program.stats.cpu_ops
        assert model(x).unique().numel() > 20
    labels = [step.label for step in program.method().executables[0].plan.steps if isinstance(step, Dispatch)]
    assert not any("f32" in label for label in labels)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.body, self.gate = nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.up = nn.Sequential(nn.PixelShuffle(2), nn.ConvTranspose2d(4, 4, 2, 2), nn.AvgPool2d(2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        return self.head(self.up(torch.cat([y.relu(), y * self.gate(x).sigmoid()], 1)))


@pytest.mark.parametrize("traced", [False, True], ids=["a module", "an ExportedProgram"])
def test_static_int8_with_dynamic_shapes(traced, export):
    torch.manual_seed(0)
    model, data = Cnn().eval(), [torch.randn(2, 3, 12, 12) for _ in range(3)]
    options = {"dynamic_shapes": [{0: Dim("n", min=1, max=5)}]}
    source = torch.export.export(model, (data[0],), **options) if traced else model
    options = {"quantize": "int8", "calibration": data} | ({} if traced else options)
    reference = exporter.trace(source, data[0], **options)
    with etwgpu.load(export(reference).buffer) as program:
        found = etwgpu.testing.compare(reference, program, data[0], max_error=5e-3)
        assert found.ok and len(found.checks) == 6 and not found.cpu_ops, found
        assert etwgpu.testing.compare(model, program, data[0], max_error=3e-2).ok


@pytest.mark.parametrize(
    ("mode", "group"), [("int8-weights", 32), ("int4", 32), ("int4", 256), ("8da4w", 64)], ids=str
)
def test_quantized_weights_at_few_and_many_rows(mode, group, check, export):
    model = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 300, bias=False))
    model[1].weight = model[0].weight
    ids, options = torch.randint(300, (8,)), {"quantize": mode, "group_size": group}
    check(model, ids, dynamic=[(0,)], runs=[ids[:1], ids[:3], ids.repeat(9)], rtol=1e-4, atol=2e-4, **options)
    assert len(export(model, ids, **options).buffer) < 300 * 256 * (1 if "8-" in mode else 0.57) + 8000


@pytest.mark.parametrize("config", ["IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig"])
def test_a_model_from_torchao_lowers_as_it_is(config, check):
    from torchao import quantization

    model, grain = nn.Sequential(nn.Linear(64, 40)), quantization.PerGroup(32)
    quantization.quantize_(model, getattr(quantization, config)(torch.int4, grain))
    check(model, torch.randn(5, 64), dynamic=[(0,)], runs=[torch.randn(1, 64)])


@pytest.mark.parametrize(
    "backend", [pytest.param("xnnpack", marks=pytest.mark.slow), "vulkan", "vulkan dynamic"]
)
def test_a_model_from_another_quantizer_lowers_as_it_is(backend, check):
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if backend == "xnnpack":
        quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True))
    else:
        config = vulkan.get_symmetric_quantization_config(is_dynamic="dynamic" in backend)
        quantizer = vulkan.VulkanQuantizer().set_global(config)
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 9)),
        torch.randn(2, 3, 6, 6),
    )
    observed = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    check(convert_pt2e(observed), x, max_error=2e-3)


def test_scales_chosen_for_each_token(check):
    def model(x):
        parameters = (*ops.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8)
        return ops.dequantize_per_token(ops.quantize_per_token(x, *parameters), *parameters, torch.float32)

    check(model, torch.randn(3, 65) + torch.tensor([[0], [-5], [5]]))


def test_executorchs_quantized_embeddings(check):
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401

    packed, scales, bytes_ = codes(11, 16).view(torch.uint8), torch.rand(11, 2) + 0.1, codes(11, 16)

    def model(ids):
        return (
            ops.embedding_byte.dtype(bytes_, scales, None, -128, 127, ids, dtype=torch.float32),
            ops.embedding_4bit.dtype(packed, scales, None, -8, 7, ids, dtype=torch.float32),
            ops.embedding_2bit.dtype(packed, scales, None, -2, 1, ids, dtype=torch.float32),
        )

    check(model, torch.tensor([10, 0, 3, 3]))


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return dq(q(x, self.scale, 0), self.scale, 0)


def broken():
    layer = nn.Linear(32, 2)
    layer.weight.data[1, 3] = torch.inf
    return layer


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        *((Scaled(s), {}, "odd: a scale .* positive and finite") for s in (0.0, -1.0, torch.inf, torch.nan)),
        (broken(), {"quantize": "int4"}, "odd: a scale .* positive and finite"),
        (
            broken(),
            {"quantize": "int8", "calibration": [torch.ones(1, 32)]},
            "odd: the weight has NaN or inf",
        ),
        (nn.Linear(32, 2), {"quantize": "int4", "group_size": 64}, "odd: the weight has 32 inputs.*of 64"),
        (nn.Linear(32, 2), {"quantize": "int8"}, r"Pass calibration=\["),
        (
            nn.Linear(32, 2),
            {"quantize": "int8", "calibration": [torch.ones(1, 5)]},
            r"calibration\[0\] does not",
        ),
        (nn.Linear(32, 2), {"quantize": "int3"}, "one of 'int8'"),
    ],
)
def test_what_cannot_be_quantized_is_refused_by_name(layer, options, message, export):
    model = nn.Sequential()
    model.odd = layer
    with pytest.raises(etwgpu.ExportError, match=message):
        export(model, torch.ones(1, 32), **options)
