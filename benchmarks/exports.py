"""Writes the files of the table's models."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import models
from benchmarks.files import FUSED, QUANTIZED, TRANSFORMERS, File


def write(file: File, path: Path) -> None:
    # ONNX Runtime keeps every node on the GPU only with Hugging Face's plain attention.
    model, x = models.build(file.model, file.small, "eager" if file.kind == "onnx" else "sdpa")
    if file.kind == "npz":
        np.savez(path, x=x.numpy(), y=model(x).numpy())
    elif file.kind == "pt":
        torch.save(model, path)
    elif file.kind == "live":
        path.write_text(str(models.live_bytes(model, x)))
    elif file.kind == "onnx":
        write_onnx(model, x, file, path)
    elif file.precision == "int8":
        write_int8(model, x, path)
    else:
        import etwgpu

        shapes = [models.dynamic_shape(file.model)] if file.kind == "dynamic" else None
        # torch.export takes a dimension of one for a constant.
        example = torch.cat([x, x]) if shapes and len(x) == 1 else x
        etwgpu.export(model, (example,), dynamic_shapes=shapes, precision=file.precision).save(path)


def write_int8(model: nn.Module, x: torch.Tensor, path: Path) -> None:
    from etwgpu import exporter

    quantized = exporter.trace(model, x, quantize="int8", calibration=[x])
    np.save(path.with_name(QUANTIZED), quantized.module()(x).numpy())
    exporter.export(quantized).save(path)


def write_onnx(model: nn.Module, x: torch.Tensor, file: File, path: Path) -> None:
    model = models.Half(model).eval() if file.precision == "f16" else model
    program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
    program.save(path, external_data=False)
    if file.model in TRANSFORMERS:
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        with suppress(Exception):  # a missing file fails the one runner that needs it
            optimize_for_ort(program.model)
            program.save(path.with_name(FUSED), external_data=False)
