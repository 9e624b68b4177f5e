"""Other libraries' models, with one added line."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.media import photographs

pytestmark = pytest.mark.slow

TEXTS = [
    "A fine film.",
    "The plot wanders for an hour, and nobody in it seems to care where it ends.",
    "I came for the music and stayed for the jokes. " * 12,
]


def pictures():
    temple, flower = map(Image.open, photographs())
    return [temple, flower.crop((100, 0, 480, 427)), flower.resize((500, 420))]


def assert_alike(got, wanted):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        got, wanted = list(got.values()), list(wanted.values())
    if isinstance(wanted, list):
        for ours, theirs in zip(got, wanted, strict=True):
            assert_alike(ours, theirs)
    else:
        assert got == pytest.approx(wanted, abs=1e-4) if isinstance(wanted, float) else got == wanted


@pytest.mark.parametrize(
    ("task", "model", "options"),
    [
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}),
        ("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", {}),
        ("image-classification", "google/vit-base-patch16-224", {"batch_size": 3}),
        ("object-detection", "facebook/detr-resnet-50", {"threshold": 0.02}),
    ],
)
def test_a_pipeline_gives_eagers_answers(task, model, options, heavy_ops):
    import transformers

    pipe = transformers.pipeline(task, model, device="cpu")
    inputs = TEXTS if "text" in pipe.model.input_modalities else pictures()
    if task == "image-classification":
        # It scales every picture to one size, so the batch varies.
        inputs = [inputs[:count] for count in (1, 2, 3)]
    if task == "object-detection":
        pipe.image_processor.size = {"shortest_edge": 256, "longest_edge": 400}
    wanted = [pipe(given, **options) for given in inputs]
    pipe.model.compile(backend="etwgpu")
    for given, answer in zip(inputs, wanted):
        assert answer
        assert_alike(pipe(given, **options), answer)
    with heavy_ops() as on_cpu:
        pipe(inputs[1], **options)
    assert not on_cpu


def test_sentence_transformers(heavy_ops):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    batches = [TEXTS[:1], TEXTS[:2], TEXTS]
    wanted = [model.encode(batch) for batch in batches]
    model.compile(backend="etwgpu")
    for batch, vectors in zip(batches, wanted):
        np.testing.assert_allclose(model.encode(batch), vectors, atol=1e-5)
    with heavy_ops() as on_cpu:
        model.encode(TEXTS)
    assert not on_cpu


@torch.no_grad()
def test_timm(heavy_ops):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    model.compile(backend="etwgpu")
    for shape in ((1, 3, 96, 96), (2, 3, 128, 160), (3, 3, 70, 75)):
        x = torch.rand(shape)
        assert_close(model(x), model.forward(x), rtol=1e-4, atol=1e-4)
    with heavy_ops() as on_cpu:
        model(x)
    assert not on_cpu


@torch.no_grad()
def test_a_diffusers_unet(heavy_ops):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=24,
    ).eval()
    unet.compile(backend="etwgpu")
    for batch, side, words, step in ((1, 16, 5, 900), (2, 24, 9, 500), (3, 8, 7, 1)):
        inputs = torch.randn(batch, 4, side, side), torch.tensor(step), torch.randn(batch, words, 24)
        assert_close(unet(*inputs).sample, unet.forward(*inputs).sample, rtol=1e-4, atol=1e-4)
    with heavy_ops() as on_cpu:
        unet(*inputs)
    assert not on_cpu
