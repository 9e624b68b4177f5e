"""Pretrained models from the Hugging Face hub, against eager."""

import re

import pytest
import timm
import torch
import transformers
from torch.export import Dim

import etwgpu
from etwgpu import exporter
from etwgpu.serialization import model as files
from etwgpu.testing.tolerance import relative_error

pytestmark = pytest.mark.slow


def load_whole(file):
    method = files.read(file.buffer).methods["forward"]
    assert len(method.blobs) == len(method.code.instructions) == 1
    return etwgpu.load(file.buffer)


@torch.no_grad()
def test_pretrained_resnet18_at_five_shapes(export):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    shapes = [{0: Dim("batch", min=1, max=8), 2: Dim.AUTO, 3: Dim.AUTO}]
    program = load_whole(export(model, torch.zeros(2, 3, 96, 128), dynamic_shapes=shapes))
    for batch, height, width in [(1, 64, 64), (2, 224, 160), (1, 97, 65), (4, 70, 131), (1, 33, 40)]:
        x = torch.randn(batch, 3, height, width)
        assert relative_error(program(x), model(x)) < 1e-4 and program.stats.cpu_ops == []


@torch.no_grad()
def test_pretrained_minilm_at_five_shapes(export):
    def call(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask.long()}

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    program = load_whole(export(model, (), call(2, 16), dynamic_shapes=dict.fromkeys(call(1, 1), sizes)))
    for size in [(1, 7), (3, 130), (2, 16), (9, 33), (1, 1)]:
        ours, theirs = program(**(inputs := call(*size))), model(**inputs)
        assert relative_error(ours.last_hidden_state, theirs.last_hidden_state) < 1e-4
        assert relative_error(ours[1], theirs.pooler_output) < 1e-4 and program.stats.cpu_ops == []


def speech():
    return {"input_features": torch.randn(1, 80, 3000) / 2, "decoder_input_ids": torch.randint(5000, (1, 7))}


def text():
    ids = torch.randint(5000, (2, 19))
    mask = (torch.arange(19) < torch.tensor([[19], [11]])).long()
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :6]}


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", speech),
        ("facebook/dinov2-small", "AutoModel", lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}),
        (
            "facebook/detr-resnet-50",
            "AutoModelForObjectDetection",
            lambda: {"pixel_values": torch.randn(1, 3, 224, 288)},
        ),
        ("facebook/wav2vec2-base-960h", "AutoModelForCTC", lambda: {"input_values": torch.randn(1, 16000)}),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", text),
    ],
    ids=lambda value: value.partition("/")[2] if isinstance(value, str) else "",
)
def test_a_model_of_another_family(name, kind, inputs, export):
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(name).eval()
    kwargs = inputs()
    kwargs |= {"use_cache": False} if "decoder_input_ids" in kwargs else {}
    etwgpu.testing.assert_matches_eager(model, (), kwargs, max_error=1e-3)


def picture(side=224):
    """Smooth like a photograph, where noise would give activations that no trained layer expects."""
    return sum(
        torch.nn.functional.interpolate(torch.randn(1, 3, n, n), side, mode="bicubic") / 2 for n in (3, 9, 30)
    )


@torch.no_grad()
def test_resnet18_in_int8_stays_int8_between_its_convolutions(export, etwgpu_load):
    torch.manual_seed(0)
    model, data = (
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        [picture(96) for _ in range(4)],
    )
    quantized = exporter.trace(model, data[0], quantize="int8", calibration=data)
    program = etwgpu_load(file := export(quantized).buffer, split=False, batch=False)
    assert len(file) < 0.3 * len(export(model, data[0]).buffer)
    assert relative_error(program(data[0]), quantized.module()(data[0])) < 2e-2 and not program.stats.cpu_ops
    executable = program.method().sole_executable
    convolutions = [n for n, step in enumerate(executable.plan.steps) if step.label.startswith("matmul")]
    assert len(convolutions) == 20 and convolutions[0] == 1
    for step in executable.plan.steps[: convolutions[-1]]:
        source = executable.plan.shaders[step.shader].source
        stores = re.findall(r"_store\d\(\w+, \w+\((.*)\)\);", source)
        assert stores and not any("bitcast<u32>" in words for words in stores), step.label


@pytest.mark.parametrize(
    "name", ["resnet50.a1_in1k", "google/vit-base-patch16-224", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_half_precision_stays_within_a_hundredth(name, export):
    torch.manual_seed(0)
    model = (
        transformers.AutoModel.from_pretrained(name)
        if "/" in name
        else timm.create_model(name, pretrained=True)
    )
    x = torch.randint(1000, 20000, (1, 128)) if "MiniLM" in name else picture()
    etwgpu.testing.assert_matches_eager(model.eval(), x, precision="f16", max_error=1e-2)
