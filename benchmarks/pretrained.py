"""Writes the files of the table's architectures with pretrained weights, from the Hugging Face hub."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.files import File
from benchmarks.models import Case, Encoder

TEXT = "A graphics processor multiplies matrices in half precision, and adds up the products in single. " * 8


def picture() -> torch.Tensor:
    """Smooth like a photograph, where noise would give activations that no trained layer expects."""
    scales = [torch.randn(1, 3, side, side) for side in (3, 9, 30)]
    return torch.stack([torch.nn.functional.interpolate(x, 224, mode="bicubic") for x in scales]).sum(0) / 2


def tones() -> np.ndarray:
    """Thirty seconds of a gliding, pulsing chord at 16 kHz."""
    time = np.arange(30 * 16000) / 16000
    phase = 2 * np.pi * (150 * time + 10 * np.sin(3 * time))
    return sum(np.sin(overtone * phase) / overtone for overtone in range(1, 12)) * np.sin(9 * time) ** 2 / 8


def build(name: str) -> Case:
    torch.manual_seed(0)
    if name == "resnet50":
        import timm

        return timm.create_model("resnet50.a1_in1k", pretrained=True), picture()

    from transformers import AutoFeatureExtractor, AutoModel, AutoTokenizer

    if name == "vit":
        return Encoder(AutoModel.from_pretrained("google/vit-base-patch16-224")), picture()
    if name == "whisper":
        extractor = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
        features = extractor(tones(), sampling_rate=16000, return_tensors="pt").input_features
        return Encoder(AutoModel.from_pretrained("openai/whisper-tiny").encoder), features
    source = "google-bert/bert-base-uncased" if name == "bert" else "sentence-transformers/all-MiniLM-L6-v2"
    ids = AutoTokenizer.from_pretrained(source)(TEXT, max_length=128, truncation=True, return_tensors="pt")
    return Encoder(AutoModel.from_pretrained(source)), ids.input_ids


def write(file: File, path: Path) -> None:
    model, x = build(file.model)
    model.float().eval()
    if file.kind == "npz":
        np.savez(path, x=x.numpy(), y=model(x).numpy())
    else:
        import etwgpu

        etwgpu.export(model, (x,), precision=file.precision).save(path)
