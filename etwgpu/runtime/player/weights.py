"""The weights and state that the graphs of one program share."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from etwgpu.errors import DeviceError, Error
from etwgpu.ir.graph import SEED_KEY
from etwgpu.plan.plan import Buffer
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import Commands, GPUBuffer

# A chunk passes through the host's cache on its way from the file to the driver.
CHUNK_BYTES = 2 << 20
# The driver holds a copy of every write until it has been submitted and has run.
FLUSH_BYTES = 16 << 20
READERS = 4

# The named data of a key, and its bytes from a start to a stop.
Data: TypeAlias = Callable[[str], memoryview]
Part: TypeAlias = Callable[[str, int, int], memoryview]
# The name of a state, and the offset of one of its segments.
_Segment: TypeAlias = tuple[str, int]

_readers = ThreadPoolExecutor(READERS, "etwgpu-read")


class WeightStore:
    """A weight or a derived buffer stays on the GPU for as long as some player binds it.

    `seed` is the first value of the state that random ops draw from; by default it is itself random.
    `part` is for a source whose `data` has to copy: no weight is then whole in host memory.
    """

    def __init__(self, device: Device, data: Data, seed: int | None = None, part: Part | None = None) -> None:
        self.device = device
        self.closed = False
        self.derived: WeakValueDictionary[Hashable, GPUBuffer] = WeakValueDictionary()
        self._data = data
        self._part = part
        self._seed = os.urandom(8) if seed is None else (seed % 2**64).to_bytes(8, "little")
        self._weights: WeakValueDictionary[Hashable, GPUBuffer] = WeakValueDictionary()
        self._states: dict[_Segment, tuple[Buffer, GPUBuffer]] = {}
        self._unflushed = 0

    @property
    def gpu_bytes(self) -> int:
        with self.device.use():
            states = [buffer for _, buffer in self._states.values()]
            return sum(buffer.size for buffer in (*self._weights.values(), *self.derived.values(), *states))

    def data(self, key: str) -> memoryview:
        return memoryview(self._seed) if key == SEED_KEY else self._data(key)

    def twin(self) -> "WeightStore":
        """A store over the same data, with a state of its own."""
        return WeightStore(self.device, self._data, part=self._part)

    def sibling(self, data: Data) -> "WeightStore":
        """A store over other data, which shares the weights that have the same key."""
        other = WeightStore(self.device, data)
        other._weights = self._weights
        other.derived = self.derived
        return other

    def get(self, spec: Buffer) -> GPUBuffer:
        """The buffer of a weight or a state."""
        self.check_open()
        if spec.kind == "state":
            segment = (spec.name, spec.offset)
            if segment not in self._states:
                self._states[segment] = spec, self._upload(spec)
            return self._states[segment][1]
        key = (spec.key, spec.offset, spec.nbytes)
        buffer = self._weights.get(key)
        if buffer is None:
            buffer = self._weights[key] = self._upload(spec)
        return buffer

    def reset(self) -> None:
        """Gives every state its initial value, or raises and changes none."""
        with self.device.use():
            self.check_open()
            self._restore(self._states, {})

    def snapshot(self, names: Collection[str]) -> Callable[[], None]:
        """Copies these states, and gives the function that puts the copies back."""
        driver = self.device.driver
        with self.device.use():
            live = {segment: held[1] for segment, held in self._states.items() if segment[0] in names}
            saved = {segment: driver.buffer(buffer.size) for segment, buffer in live.items()}
            driver.run(Commands([(live[segment], 0, copy, 0, copy.size) for segment, copy in saved.items()]))

        def restore() -> None:
            with self.device.use():
                self._restore([segment for segment in self._states if segment[0] in names], saved)

        return restore

    def close(self) -> None:
        """The memory returns once the runners are closed too."""
        self.closed = True
        with contextlib.suppress(DeviceError), self.device.use():
            self._states.clear()
            self._weights.clear()
            self.derived.clear()
            self.device.driver.finish()

    def check_open(self) -> None:
        if self.closed:
            raise Error("This program is closed. Load it again.")

    def _restore(self, segments: Iterable[_Segment], saved: Mapping[_Segment, GPUBuffer]) -> None:
        """Gives each its saved value, or else its first. All that can fail comes before the one submit."""
        copies = []
        clears = []
        for segment in segments:
            spec, buffer = self._states[segment]
            if segment in saved or spec.key:
                copies.append((saved.get(segment) or self._upload(spec), 0, buffer, 0, buffer.size))
            else:
                clears.append(buffer)
        self.device.driver.run(Commands(copies, clears=clears))

    def _chunks(self, spec: Buffer) -> Iterator[memoryview]:
        end = spec.offset + int(spec.nbytes)
        spans = [(start, min(start + CHUNK_BYTES, end)) for start in range(spec.offset, end, CHUNK_BYTES)]
        if self._part is None or spec.key == SEED_KEY:
            whole = np.frombuffer(self.data(spec.key), np.uint8)
            yield from (whole[start:stop].data for start, stop in spans)
        elif spans:
            # The next chunks are read while the driver copies this one.
            first, *later = spans
            reading = deque(_readers.submit(self._part, spec.key, *span) for span in later[:READERS])
            yield self._part(spec.key, *first)
            for span in later[READERS:]:
                reading.append(_readers.submit(self._part, spec.key, *span))
                yield reading.popleft().result()
            while reading:
                yield reading.popleft().result()

    def _upload(self, spec: Buffer) -> GPUBuffer:
        driver = self.device.driver
        buffer = driver.buffer(int(spec.nbytes))
        if not spec.key:
            return buffer
        for number, view in enumerate(self._chunks(spec)):
            chunk = np.frombuffer(view, np.uint8)
            at = number * CHUNK_BYTES
            driver.write(buffer, at, np.pad(chunk, (0, -chunk.size % 4)) if chunk.size % 4 else chunk)
            self._unflushed += chunk.size
            if self._unflushed >= FLUSH_BYTES:
                self._unflushed = 0
                driver.drain()
        return buffer
