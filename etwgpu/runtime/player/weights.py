"""The weights and state that the executables of one program share."""

import contextlib
import mmap
import os
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np

from etwgpu.errors import DeviceError, Error
from etwgpu.ir.graph import SEED_KEY
from etwgpu.plan.plan import Buffer
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import Bytes, GPUBuffer

# wgpu holds a copy of every write until it has been submitted and has run.
CHUNK_BYTES = 16 << 20


class WeightStore:
    """A weight or a derived buffer stays on the GPU for as long as some player binds it.

    `seed` is the first value of the state that random ops draw from; by default it is itself random.
    """

    def __init__(self, device: Device, data: Callable[[str], memoryview], seed: int | None = None) -> None:
        self.device = device
        self._data = data
        self._seed = os.urandom(8) if seed is None else (seed % 2**64).to_bytes(8, "little")
        self.closed = False
        self.derived: WeakValueDictionary[Hashable, GPUBuffer] = WeakValueDictionary()
        self._weights: WeakValueDictionary[Hashable, GPUBuffer] = WeakValueDictionary()
        self._states: dict[Hashable, tuple[Buffer, GPUBuffer]] = {}
        self._unflushed = 0

    @property
    def gpu_bytes(self) -> int:
        with self.device.use():
            states = [buffer for _, buffer in self._states.values()]
            return sum(buffer.size for buffer in (*self._weights.values(), *self.derived.values(), *states))

    def data(self, key: str) -> memoryview:
        return memoryview(self._seed) if key == SEED_KEY else self._data(key)

    def get(self, spec: Buffer) -> GPUBuffer:
        """The buffer of a weight or a state."""
        self.check_open()
        if spec.kind == "state":
            name = (spec.name, spec.offset)
            if name not in self._states:
                self._states[name] = spec, self._upload(spec)
            return self._states[name][1]
        key = (spec.key, spec.offset, spec.nbytes)
        buffer = self._weights.get(key)
        if buffer is None:
            buffer = self._weights[key] = self._upload(spec)
        return buffer

    def reset(self) -> None:
        """Gives every state its initial value."""
        driver = self.device.driver
        with self.device.use():
            self.check_open()
            driver.clear([buffer for _, buffer in self._states.values()])
            for spec, buffer in self._states.values():
                self._fill(buffer, spec)

    def close(self) -> None:
        """The memory returns once the executables are closed too."""
        self.closed = True
        with contextlib.suppress(DeviceError), self.device.use():
            self._states.clear()
            self._weights.clear()
            self.derived.clear()
            self.device.driver.finish()

    def check_open(self) -> None:
        if self.closed:
            raise Error("This program is closed. Load it again.")

    def _upload(self, spec: Buffer) -> GPUBuffer:
        buffer = self.device.driver.buffer(int(spec.nbytes))
        self._fill(buffer, spec)
        return buffer

    def _fill(self, buffer: GPUBuffer, spec: Buffer) -> None:
        if not spec.key:
            return
        driver, view = self.device.driver, self.data(spec.key)
        data = np.frombuffer(view, np.uint8)[spec.offset : spec.offset + int(spec.nbytes)]
        for start in range(0, data.size, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            driver.write(buffer, start, np.pad(chunk, (0, -chunk.size % 4)) if chunk.size % 4 else chunk)
            _forget(view, chunk)
            self._unflushed += chunk.size
            if self._unflushed >= CHUNK_BYTES:
                self._unflushed = 0
                driver.finish()


def _forget(view: memoryview, chunk: Bytes) -> None:
    """Drops the pages of a mapped file from this process; the file still has them."""
    file = view.obj
    if isinstance(file, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and chunk.size >= 1 << 16:
        whole = np.frombuffer(file, np.uint8)
        # A private mapping that was written to would lose the changes.
        if not whole.flags.writeable:
            start = chunk.ctypes.data - whole.ctypes.data
            extra = start % mmap.PAGESIZE
            file.madvise(mmap.MADV_DONTNEED, start - extra, chunk.size + extra)
