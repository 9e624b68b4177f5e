"""The single operators in PyTorch on CUDA, each by the fastest of its routes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import common, cuda, operators
from benchmarks.files import File
from benchmarks.runners import TOLERANCE

Route = Callable[[], torch.Tensor]


def linear_routes(linear: nn.Linear, x: torch.Tensor) -> dict[str, Route]:
    return {
        "linear, then GELU": lambda: nn.functional.gelu(linear(x)),
        "cuBLASLt with its tanh GELU": lambda: torch._addmm_activation(
            linear.bias, x, linear.weight.T, use_gelu=True
        ),
    }


def attention_routes(*inputs: torch.Tensor) -> dict[str, Route]:
    def attend(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return nn.functional.scaled_dot_product_attention(*inputs)

    backends = {
        "cuDNN attention": SDPBackend.CUDNN_ATTENTION,
        "flash attention": SDPBackend.FLASH_ATTENTION,
        "memory-efficient attention": SDPBackend.EFFICIENT_ATTENTION,
    }
    return {name: partial(attend, backend) for name, backend in backends.items()}


def int8_routes(linear: nn.Linear, x: torch.Tensor) -> tuple[Route, Route]:
    """The whole layer, and its integer product alone."""
    x_scale = x.abs().max() / 127
    weight_scales = linear.weight.abs().amax(1) / 127
    weight = (linear.weight / weight_scales[:, None]).round().to(torch.int8)
    scales = x_scale * weight_scales

    def quantized() -> torch.Tensor:
        return (x / x_scale).round_().to(torch.int8)

    def whole() -> torch.Tensor:
        return nn.functional.gelu(torch.addcmul(linear.bias, torch._int_mm(quantized(), weight.T), scales))

    return whole, partial(torch._int_mm, quantized(), weight.T)


def fastest(routes: dict[str, Route], y: common.Array, tolerance: float) -> dict[str, float]:
    """`seconds` and `error` of the best among the routes that run and are right."""
    results = []
    failure = ""
    for name, route in routes.items():
        try:
            seconds, result = cuda.kernel_seconds(route)
            error = common.verified(result, y, tolerance)
        except Exception as raised:
            failure = common.reason(raised)
            common.note(f"  CUDA, {name}: {failure}")
        else:
            common.note(f"  CUDA, {name}: {seconds * 1e6:.1f} µs")
            results.append({"seconds": seconds, "error": error})
    if not results:
        raise RuntimeError(failure)
    return min(results, key=lambda result: result["seconds"])


def measure(file: File) -> dict[str, float]:
    """Int4 weights are left in f16, as PyTorch's own int4 kernel is meant for a few rows."""
    cuda.configure()
    _, y = common.load_reference(file.reference.path)
    model, inputs = operators.build(file.model, file.small)
    dtype = torch.float16 if file.precision.startswith("f16") else torch.float32
    model.to("cuda", dtype)
    on_gpu = [x.to("cuda", dtype) for x in inputs]
    if not isinstance(model, operators.LinearGelu):
        return fastest(attention_routes(*on_gpu), y, TOLERANCE["f16"])
    if dtype == torch.float16:
        return fastest(linear_routes(model.linear, *on_gpu), y, TOLERANCE["f16"])
    whole, product = int8_routes(model.linear, *on_gpu)
    figures = fastest({"int8 in separate passes": whole}, y, TOLERANCE["int8"])
    return figures | {"product_seconds": cuda.kernel_seconds(product)[0]}
