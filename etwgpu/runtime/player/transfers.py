"""Mapped buffers through which a call's inputs go up and its results come down."""

import mmap
import time
from collections.abc import Sequence

from etwgpu.runtime.gpu import tally
from etwgpu.runtime.gpu.copying import copy_bytes
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import Bytes, Commands, Copy, Encoded, GPUBuffer, Usage

# A GPU buffer, and the host memory that matches its first bytes.
Piece = tuple[GPUBuffer, Bytes]
# A GPU buffer, and how many of its first bytes are meant.
Span = tuple[GPUBuffer, int]
# A submit costs about as much as encoding a third of this many dispatches.
PART = 24
# Sealed commands that no call wants cost one run in vain. So they are made only after this many
# equal calls, and only for calls so short that the host's part counts.
SEAL_AFTER = 4
SEAL_SECONDS = 0.05
# Calls are bound by the host from a short wait for the GPU until a long one.
SHORT_WAIT_SECONDS = 50e-6
LONG_WAIT_SECONDS = 100e-6


def roomy(nbytes: int) -> int:
    """A size up to an eighth larger, so that slowly growing inputs seldom need a new buffer."""
    return nbytes + -nbytes % (1 << max(nbytes.bit_length() - 4, 8))


def _parts(commands: Commands) -> list[Commands]:
    """The same work in pieces, so that the GPU starts on one while the next is encoded."""
    return commands.pieces(range(PART, len(commands.launches) - PART // 2, PART))


class _Lane:
    """One direction. It is one buffer, unless a call moves more than a buffer may hold."""

    def __init__(self, device: Device, usage: Usage) -> None:
        self.driver = device.driver
        self.usage = usage
        self.limit = device.target.max_binding_bytes
        self.buffers: list[GPUBuffer] = []
        # The staging buffer and offset of each piece, and the copies that connect them.
        self.places: list[tuple[GPUBuffer, int]] = []
        self.copies: list[Copy] = []
        self._arranged: Sequence[Span] = []

    def arrange(self, wanted: Sequence[Span]) -> None:
        if wanted == self._arranged:
            return
        ends: list[int] = []
        spots = []
        for _, size in wanted:
            if not ends or ends[-1] + size > self.limit:
                ends.append(0)
            spots.append((len(ends) - 1, ends[-1]))
            ends[-1] += size + -size % 256
        if len(ends) > len(self.buffers) or any(e > b.size for e, b in zip(ends, self.buffers, strict=False)):
            self.buffers = [self.driver.buffer(roomy(end), self.usage) for end in ends]
            if self.usage is Usage.UPLOAD:
                self.map()
        self.places = [(self.buffers[i], offset) for i, offset in spots]
        self.copies = [
            (*place, buffer, 0, size + -size % 4)
            if self.usage is Usage.UPLOAD
            else (buffer, 0, *place, size + -size % 4)
            for place, (buffer, size) in zip(self.places, wanted, strict=True)
        ]
        self._arranged = wanted

    def map(self) -> None:
        for buffer in self.buffers:
            self.driver.map(buffer)

    def wait(self) -> None:
        for buffer in self.buffers:
            self.driver.wait(buffer)

    def unmap(self) -> None:
        for buffer in self.buffers:
            self.driver.unmap(buffer)


class Transfer:
    """Carries one call at a time. One that an exception interrupts is dropped, not reused.

    A `divisible` call may reach the GPU in several submits.
    """

    def __init__(self, device: Device, divisible: bool) -> None:
        self._device = device
        self._driver = device.driver
        self._divisible = divisible
        self._up = _Lane(device, Usage.UPLOAD)
        self._down = _Lane(device, Usage.DOWNLOAD)
        self._arranged: tuple[Sequence[Span], Sequence[Span], Commands] | None = None
        self._commands = Commands()
        # The driver's pieces of those, by whether they are as whole as can be.
        self._counted: dict[bool, Sequence[Commands]] = {}
        # How many calls in a row have had these commands. New sizes begin at 0, and the first at 1.
        self._streak = 0
        # The next call's commands, if it is like the last.
        self._ahead: Encoded | None = None
        self._sealed = False
        # What the receipt must add up to. It is the last of the downloads.
        self._total = 0
        self._sent_at = 0.0
        self._seconds = 0.0
        self._host_bound = False

    def arrange(self, uploads: Sequence[Piece], downloads: Sequence[Span], work: Commands) -> None:
        """Gets ready to `send` this work."""
        spans = [(buffer, data.size) for buffer, data in uploads]
        if (spans, downloads, work) == self._arranged:
            self._streak += 1
            return
        self._streak = 0 if self._arranged else 1
        self._ahead = None
        self._counted = {}
        if self._sealed:
            self._sealed = False
            self._up = _Lane(self._device, Usage.UPLOAD)
            self._down = _Lane(self._device, Usage.DOWNLOAD)
            self._driver.sweep()
        self._up.arrange(spans)
        self._down.arrange([*downloads, (self._driver.tally, tally.NBYTES)])
        self._commands = work._replace(before=[*self._up.copies, *work.before], after=self._down.copies)
        self._arranged = spans, downloads, work

    def send(self, uploads: Sequence[Piece], extra: Commands) -> None:
        """Submits the work, with the copies of `extra`, which differ at every call, around it."""
        driver = self._driver
        up = self._up
        down = self._down
        later: list[Commands] = []
        if self._ahead is None:
            first, *later = _parts(self._commands) if self._divisible else [self._commands]
            encoded = [driver.encode(first)]
        else:
            encoded = [self._ahead]
        self._ahead = None
        self._sealed = False
        if extra.before:
            encoded.insert(0, driver.encode_copies(extra.before))
        up.wait()
        for (buffer, offset), (_, data) in zip(up.places, uploads, strict=True):
            driver.put(buffer, offset, data)
        up.unmap()
        for part in later:
            driver.submit(encoded)
            encoded = [driver.encode(part)]
        if extra.after:
            encoded.append(driver.encode_copies(extra.after, down.places[-1]))
        self._total = driver.submit(encoded)
        self._sent_at = time.perf_counter()
        down.map()
        up.map()

    def encode_ahead(self, preserved: Sequence[GPUBuffer] | None, overlaps: bool) -> None:
        """Encodes the next call while the GPU runs this one, unless the sizes keep changing.

        `preserved` is given if the work may run once more between two calls: the states that it writes.
        A call that `overlaps` another finds the GPU busy, and gains nothing by an early start.
        """
        if self._streak:
            whole = self._host_bound or overlaps
            if whole not in self._counted:
                self._counted[whole] = self._driver.counted(self._commands, whole)
            self._ahead = self._driver.encode_counted(self._counted[whole])
            if preserved is not None and self._streak > SEAL_AFTER and self._seconds < SEAL_SECONDS:
                self._sealed = True
                self._driver.seal(self._ahead, preserved)

    def receive(self, downloads: Sequence[Bytes]) -> None:
        # New arrays take their page faults now, while the GPU is still busy.
        for out in downloads:
            out[:: mmap.PAGESIZE] = 0
        began = time.perf_counter()
        self._down.wait()
        done = time.perf_counter()
        self._seconds = done - self._sent_at
        self._host_bound = done - began < (LONG_WAIT_SECONDS if self._host_bound else SHORT_WAIT_SECONDS)
        *places, (viewed, offset) = self._down.places
        view = self._driver.view(viewed)
        self._driver.check(view, offset, self._total)
        for (buffer, offset), out in zip(places, downloads, strict=True):
            if buffer is not viewed:
                viewed = buffer
                view = self._driver.view(buffer)
            copy_bytes(out, view[offset : offset + out.size], buffer)
        self._down.unmap()
