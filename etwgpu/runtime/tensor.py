"""Tensors that stay on the GPU between calls."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etwgpu.ir.dtype import DType
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import Copy, GPUBuffer


class DeviceTensor:
    """A result left on the GPU. It belongs to the caller, and any program takes it as an input."""

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, ...]) -> None:
        self.device = device
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.segment_bytes = segment = device.target.max_binding_bytes
        self.segments = [
            device.driver.buffer(min(self.nbytes - at, segment)) for at in range(0, self.nbytes, segment)
        ]

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device.name}>"

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory."""
        data = np.empty(self.nbytes, np.uint8)
        with self.device.use():
            for i, segment in enumerate(self.segments):
                self.device.driver.read(segment, data[i * self.segment_bytes : (i + 1) * self.segment_bytes])
        return data.view(self.dtype.numpy).reshape(self.shape)


def copies(
    source: Sequence[GPUBuffer],
    source_segment: int,
    target: Sequence[GPUBuffer],
    target_segment: int,
    nbytes: int,
) -> list[Copy]:
    """Moves `nbytes` between two runs of segments."""
    moves: list[Copy] = []
    at = 0
    while at < nbytes:
        (i, start), (j, offset) = divmod(at, source_segment), divmod(at, target_segment)
        size = min(nbytes - at, source_segment - start, target_segment - offset)
        moves.append((source[i], start, target[j], offset, size + -size % 4))
        at += size
    return moves
