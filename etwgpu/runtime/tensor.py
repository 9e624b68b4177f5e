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
        self.page_bytes = page = device.target.max_binding_bytes
        self.pages = [device.driver.buffer(min(self.nbytes - at, page)) for at in range(0, self.nbytes, page)]

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device.name}>"

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory."""
        data = np.empty(self.nbytes, np.uint8)
        with self.device.use():
            for i, page in enumerate(self.pages):
                self.device.driver.read(page, data[i * self.page_bytes : (i + 1) * self.page_bytes])
        return data.view(self.dtype.numpy).reshape(self.shape)


def copies(
    source: Sequence[GPUBuffer], source_page: int, target: Sequence[GPUBuffer], target_page: int, nbytes: int
) -> list[Copy]:
    """Moves `nbytes` between two runs of pages."""
    moves: list[Copy] = []
    at = 0
    while at < nbytes:
        (i, start), (j, offset) = divmod(at, source_page), divmod(at, target_page)
        size = min(nbytes - at, source_page - start, target_page - offset)
        moves.append((source[i], start, target[j], offset, size + -size % 4))
        at += size
    return moves
