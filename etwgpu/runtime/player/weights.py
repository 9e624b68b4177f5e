"""The weights and state that the graphs of one program share."""

import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from etwgpu.errors import DeviceError, Error
from etwgpu.ir.graph import SEED_KEY
from etwgpu.plan.plan import Buffer
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import Commands, GPUBuffer
from etwgpu.runtime.player.uploads import Reader, Upload, Uploader

# The named data of a key, and its bytes from a start to a stop.
Data: TypeAlias = Callable[[str], memoryview]
Part: TypeAlias = Callable[[str, int, int], memoryview]
# The name of a state, and the offset of one of its segments.
_Segment: TypeAlias = tuple[str, int]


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

    def get(self, specs: Sequence[Buffer], uploader: Uploader) -> list[GPUBuffer]:
        """The buffers of weights and states. New ones are kept only once all have their contents."""
        self.check_open()
        buffers = {_identity(spec): buffer for spec in specs if (buffer := self._existing(spec))}
        missing = {_identity(spec): spec for spec in specs if _identity(spec) not in buffers}
        made = self._upload(list(missing.values()), uploader)
        for (identity, spec), buffer in zip(missing.items(), made, strict=True):
            buffers[identity] = buffer
            if spec.kind == "state":
                self._states[_segment(spec)] = spec, buffer
            else:
                self._weights[identity] = buffer
        return [buffers[_identity(spec)] for spec in specs]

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
        states = {segment: self._states[segment] for segment in segments}
        from_file = {key: spec for key, (spec, _) in states.items() if spec.key and key not in saved}
        uploaded = self._upload(list(from_file.values()), Uploader(self.device.driver))
        sources = {**saved, **dict(zip(from_file, uploaded, strict=True))}
        copies = []
        clears = []
        for segment, (_, buffer) in states.items():
            if segment in sources:
                copies.append((sources[segment], 0, buffer, 0, buffer.size))
            else:
                clears.append(buffer)
        self.device.driver.run(Commands(copies, clears=clears))

    def _existing(self, spec: Buffer) -> GPUBuffer | None:
        if spec.kind != "state":
            return self._weights.get(_identity(spec))
        held = self._states.get(_segment(spec))
        return held[1] if held else None

    def _upload(self, specs: Sequence[Buffer], uploader: Uploader) -> list[GPUBuffer]:
        buffers = [self.device.driver.buffer(int(spec.nbytes)) for spec in specs]
        uploader.send(
            Upload(self._reader(spec.key), spec.offset, int(spec.nbytes), buffer)
            for spec, buffer in zip(specs, buffers, strict=True)
            if spec.key
        )
        return buffers

    def _reader(self, key: str) -> Reader:
        if self._part and key != SEED_KEY:
            return partial(self._part, key)
        whole = np.frombuffer(self.data(key), np.uint8)
        return lambda start, stop: whole[start:stop].data


def _segment(state: Buffer) -> _Segment:
    return state.name, state.offset


def _identity(spec: Buffer) -> Hashable:
    return _segment(spec) if spec.kind == "state" else (spec.key, spec.offset, spec.nbytes)
