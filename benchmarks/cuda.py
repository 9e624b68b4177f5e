"""PyTorch on CUDA as a peer, eager and under CUDA graphs, at its best settings."""

import copy
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import common
from benchmarks.common import Array, Call
from benchmarks.models import Encoder, Half


def configure() -> None:
    """Must come before any convolution: cuDNN keeps its first choice for a shape, timed or not."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # They copy a large input to pinned memory together.
    torch.set_num_threads(min(os.cpu_count() or 1, 8))


def capture(function: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """A graph of `function`, and the tensor that each replay writes."""
    # Libraries allocate and time their kernels at the first calls, which a capture does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            result = function()
    except Exception as error:
        # Ending a broken capture raises too, and only the error before that one names the cause.
        raise RuntimeError(f"the capture failed: {error.__context__ or error}") from None
    return graph, result


def kernel_seconds(function: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    """The time of `function` by the GPU's clock, in replays that follow without a gap, and its result."""
    replays = 10
    graph, result = capture(function)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)

    def burst() -> float:
        # The GPU is busy with this one while the host queues the others.
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / replays / 1e3

    common.warm_up(burst, 200)
    return statistics.median(burst() for _ in range(10)), result.cpu()


class UnmaskedBert(nn.Module):
    """During a capture transformers may make a mask that hides nothing, and rules out flash attention."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.embeddings = bert.embeddings
        self.encoder = bert.encoder

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.encoder(self.embeddings(input_ids=ids)).last_hidden_state


class ChannelsLast(nn.Module):
    """Changes the layout on the GPU, and the type in the same pass."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to(memory_format=torch.channels_last)
        self.dtype = dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x.to(dtype=self.dtype, memory_format=torch.channels_last))


class HostToHost:
    """A model on the GPU, called with an ordinary array. The result is a view of pinned memory."""

    def __init__(self, model: nn.Module, x: Array, y: Array, graphed: bool) -> None:
        self.model = model
        self.pinned_x = torch.from_numpy(x).pin_memory()
        self.pinned_y = torch.zeros(y.shape).pin_memory()
        self.result = self.pinned_y.numpy()
        self.gpu_x = self.pinned_x.cuda()
        self.stream = torch.cuda.current_stream()
        self.captured = capture(self.forward) if graphed else None

    def forward(self) -> torch.Tensor:
        with torch.inference_mode():
            return self.model(self.gpu_x)

    def staged(self, x: Array) -> Array:
        self.pinned_x.copy_(torch.from_numpy(x))
        return self.run(self.pinned_x)

    def direct(self, x: Array) -> Array:
        """CUDA stages the input in pinned memory of its own."""
        return self.run(torch.from_numpy(x))

    def run(self, host_x: torch.Tensor) -> Array:
        self.gpu_x.copy_(host_x, non_blocking=True)
        if self.captured:
            graph, gpu_y = self.captured
            graph.replay()
        else:
            gpu_y = self.forward()
        self.pinned_y.copy_(gpu_y, non_blocking=True)
        self.stream.synchronize()
        return self.result


@contextmanager
def runner(path: Path, precision: str, x: Array, y: Array, graphed: bool) -> Iterator[Call]:
    """Times each layout with each way to upload, and gives the fastest. It needs the GPU to itself."""
    configure()
    model = torch.load(path, weights_only=False).cuda()
    if isinstance(model, Encoder) and type(model.model).__name__ == "BertModel":
        model = UnmaskedBert(model.model)
    model = Half(model) if precision == "f16" else model
    layouts = {"contiguous": model}
    if x.ndim == 4:
        layouts["channels-last"] = ChannelsLast(model, torch.float16 if precision == "f16" else torch.float32)
    calls: dict[str, Call] = {}
    for layout, module in layouts.items():
        route = HostToHost(module, x, y, graphed)
        calls[f"{layout}, pinned input"] = route.staged
        calls[f"{layout}, direct upload"] = route.direct
    times = {name: common.turn_ms(partial(call, x), 5) for name, call in calls.items()}
    common.note("PyTorch's settings: " + "; ".join(f"{name} {ms:.3f} ms" for name, ms in times.items()))
    yield calls[min(times, key=times.__getitem__)]
