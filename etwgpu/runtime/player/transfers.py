"""Mapped buffers through which a call's inputs go up and its results come down."""

import mmap
from collections.abc import Sequence
from typing import Any

from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.gpu.driver import DOWNLOAD, UPLOAD, Bytes, Commands, Copy, GPUBuffer

# A GPU buffer, and the host memory that matches its first bytes.
Piece = tuple[GPUBuffer, Bytes]
# A submit costs about as much as encoding a third of this many dispatches.
PART = 24


def roomy(nbytes: int) -> int:
    """A size up to an eighth larger, so that slowly growing inputs seldom need a new buffer."""
    return nbytes + -nbytes % (1 << max(nbytes.bit_length() - 4, 8))


def _parts(commands: Commands) -> list[Commands]:
    """The same work in pieces, so that the GPU starts on one while the next is encoded."""
    before, launches, after = commands
    starts = range(0, max(len(launches) - PART // 2, 1), PART)
    middle = [Commands(before if start == 0 else (), launches[start : start + PART]) for start in starts[:-1]]
    return [*middle, Commands(() if middle else before, launches[starts[-1] :], after)]


class _Lane:
    """One direction. It is one buffer, unless a call moves more than a buffer may hold."""

    def __init__(self, device: Device, usage: int) -> None:
        self.driver = device.driver
        self.usage = usage
        self.limit = device.target.max_binding_bytes
        self.buffers: list[GPUBuffer] = []
        self.tickets: list[Any] = []
        # The staging buffer and offset of each piece, and the copies that connect them.
        self.places: list[tuple[GPUBuffer, int]] = []
        self.copies: list[Copy] = []
        self._arranged: list[tuple[GPUBuffer, int]] = []

    def arrange(self, pieces: Sequence[Piece]) -> None:
        wanted = [(buffer, data.size) for buffer, data in pieces]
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
            if self.usage == UPLOAD:
                self.map()
        self.places = [(self.buffers[i], offset) for i, offset in spots]
        self.copies = [
            (*place, buffer, 0, size + -size % 4)
            if self.usage == UPLOAD
            else (buffer, 0, *place, size + -size % 4)
            for place, (buffer, size) in zip(self.places, wanted, strict=True)
        ]
        self._arranged = wanted

    def map(self) -> None:
        self.tickets = [self.driver.map(buffer) for buffer in self.buffers]

    def wait(self) -> None:
        for ticket in self.tickets:
            self.driver.wait(ticket)

    def unmap(self) -> None:
        for buffer in self.buffers:
            self.driver.unmap(buffer)


class Transfer:
    """Carries one call at a time. One that an exception interrupts is dropped, not reused.

    A `divisible` call may reach the GPU in several submits.
    """

    def __init__(self, device: Device, divisible: bool) -> None:
        self._driver, self._divisible = device.driver, divisible
        self._up, self._down = _Lane(device, UPLOAD), _Lane(device, DOWNLOAD)
        self._last: Commands | None = None
        self._encoded: Any = None

    def send(
        self, uploads: Sequence[Piece], downloads: Sequence[Piece], work: Commands, extra: Commands
    ) -> None:
        """Submits `work`, with the copies of `extra`, which differ at every call, around it."""
        driver, up, down = self._driver, self._up, self._down
        up.arrange(uploads)
        down.arrange(downloads)
        commands = Commands([*up.copies, *work.before], work.launches, down.copies)
        steady = self._last is None or self._last == commands
        ahead, self._last, self._encoded = self._encoded, commands, None
        encoded, later = [ahead], list[Commands]()
        if not steady or ahead is None:
            first, *later = _parts(commands) if self._divisible else [commands]
            # On a lost device this raises, where the public API's wait below would never end.
            encoded = [driver.encode(first)]
        if extra.before:
            encoded.insert(0, driver.encode(Commands(extra.before)))
        up.wait()
        for (buffer, offset), (_, data) in zip(up.places, uploads, strict=True):
            driver.put(buffer, offset, data)
        up.unmap()
        for part in later:
            driver.submit(encoded)
            encoded = [driver.encode(part)]
        if extra.after:
            encoded.append(driver.encode(Commands(extra.after)))
        driver.submit(encoded)
        down.map()
        up.map()
        # The next call is encoded while the GPU runs this one, unless the sizes keep changing.
        if steady and driver.drops_commands:
            self._encoded = driver.encode(commands)

    def receive(self, downloads: Sequence[Piece]) -> None:
        # New arrays take their page faults now, while the GPU is still busy.
        for _, out in downloads:
            out[:: mmap.PAGESIZE] = 0
        self._down.wait()
        for (buffer, offset), (_, out) in zip(self._down.places, downloads, strict=True):
            self._driver.get(buffer, offset, out)
        self._down.unmap()
