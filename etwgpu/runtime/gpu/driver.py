"""What the runtime asks of a WebGPU implementation, and the handles that it gets back."""

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import MatrixShape
from etwgpu.runtime.gpu import tally
from etwgpu.runtime.gpu.copying import copy_bytes

# The optional features that etwgpu can use.
FEATURES = ("shader-f16", "subgroup", "timestamp-query")
# Metal allows 1,364 passes in an encoder.
_MAX_TIMED = 1024
_ONE = np.ones(1, np.uint32)
LOST = "The GPU was lost: its driver was reset or removed. Load the program again, or restart the process."
_SKIPPED = (
    "The GPU was lost: the system ended some of its work, as it does when that takes too long or memory "
    "is short. Load the program again."
)

T = TypeVar("T")


class Usage(enum.IntEnum):
    """What a buffer is for. The values are WebGPU's usage flags, with those for the copies it needs."""

    STORAGE = 0x80 | 0x04 | 0x08
    UNIFORM = 0x40 | 0x08
    UPLOAD = 0x02 | 0x04
    DOWNLOAD = 0x01 | 0x08
    SHARED = 0x08
    TIMESTAMPS = 0x200 | 0x04


class Handle:
    """An object of a driver, which is freed by dropping it. Only that driver knows what `raw` is."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw


class GPUBuffer(Handle):
    def __init__(self, raw: Any, size: int, usage: Usage) -> None:
        self.raw = raw
        self.size = size
        self.usage = usage
        # The driver's record of the latest request to map it.
        self.mapping: Any = None


class Layout(Handle):
    """The kinds of a shader's bindings."""


class Pipeline(Handle):
    def __init__(self, raw: Any, layout: Layout) -> None:
        self.raw = raw
        self.layout = layout


class BindGroup(Handle):
    """The buffers of a dispatch."""


class Encoded(Handle):
    """Commands that can be submitted once. `raw` lists their pieces, and each later piece starts a submit."""

    # What they add to the tally.
    flag: int | None = None
    passes = 0


Bytes: TypeAlias = NDArray[np.uint8]
# Source, its offset, destination, its offset, bytes.
Copy: TypeAlias = tuple[GPUBuffer, int, GPUBuffer, int, int]
# The last two are the grid's x and y.
Launch: TypeAlias = tuple[Pipeline, BindGroup, int, int]
# Buffer, offset, bytes.
Binding: TypeAlias = tuple[GPUBuffer, int, int]


class Commands(NamedTuple):
    """Buffers to fill with zeros, copies, one compute pass, and more copies."""

    before: Sequence[Copy] = ()
    launches: Sequence[Launch] = ()
    after: Sequence[Copy] = ()
    clears: Sequence[GPUBuffer] = ()
    # The positions of the launches that must start a submit, lest a watchdog end the one before.
    cuts: Sequence[int] = ()

    def pieces(self, more_cuts: Iterable[int] = ()) -> list["Commands"]:
        """The same work without cuts."""
        starts = sorted({*self.cuts, *more_cuts})
        if not starts:
            return [self]
        return [
            Commands(self.before, self.launches[: starts[0]], clears=self.clears),
            *(Commands(launches=self.launches[start:stop]) for start, stop in pairwise(starts)),
            Commands(launches=self.launches[starts[-1] :], after=self.after),
        ]


@dataclass(eq=False)
class Adapter(abc.ABC):
    """A GPU that can be opened.

    `info` has its "device", "vendor", "description", "vendor_id", "device_id", "adapter_type",
    "backend_type" and "driver". `features` are those of `FEATURES` that it has, and `limits` have names
    like "max-buffer-size". `min_subgroup` is 0 where the implementation does not report it.
    """

    # "wgpu" or "dawn".
    driver: ClassVar[str]
    info: Mapping[str, Any]
    features: frozenset[str]
    limits: Mapping[str, int]
    min_subgroup: int
    # What its matrix units multiply, if this driver can use them.
    matrices: tuple[MatrixShape, ...] = field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return f"{self.info['device']} ({self.info['backend_type']})"

    @property
    def software(self) -> bool:
        return bool(self.info["adapter_type"] == "CPU")

    @abc.abstractmethod
    def open(self, features: Sequence[str], limits: Mapping[str, int]) -> "Driver":
        """A device with these features, and the adapter's limits but for those given."""


class Driver(abc.ABC):
    """An open device. One thread at a time may use it, but for `pipeline`. Failures raise DeviceError.

    Buffers are never destroyed, only dropped: submitting a destroyed one aborts the process.
    """

    # The implementation and the way to it, for people.
    name: str
    limits: Mapping[str, int]
    # Why the device takes no more work, once it does not.
    failure: str | None = None
    # Whether a submit is one command buffer that cannot end halfway unreported. It then needs no flags,
    # and is counted at its start, where the GPU does not have to wait for that.
    submits_whole = False

    def __init__(self) -> None:
        self.zeros = self.buffer(16)
        self._one = self.buffer(4)
        # Flags are copies of it. Dawn's first write costs milliseconds, so it is spared where it can be.
        if not self.submits_whole:
            self._write(self._one, 0, _ONE)
        # A receipt is a copy of this buffer that ends a submit, and `check` takes one.
        self.tally = self.buffer(tally.NBYTES)
        self._expected = tally.Tally()
        # False while a submit is under way, and after one was interrupted.
        self._is_counted = True
        self._flags_apart = cycle(tally.APART)
        layout = self.layout([True], False)
        counter = self.pipeline(Shader(tally.SOURCE, (True,), trusted=True), layout)
        self._count: Launch = (counter, self.group(layout, [(self.tally, 0, tally.NBYTES)]), 1, 1)

    def buffer(self, nbytes: int, usage: Usage = Usage.STORAGE) -> GPUBuffer:
        """Zeros, and at least 16 of them: a binding of no bytes aborts the process."""
        return self._buffer(max(nbytes + -nbytes % 16, 16), usage)

    @abc.abstractmethod
    def _buffer(self, size: int, usage: Usage) -> GPUBuffer: ...

    def shared(self, nbytes: int) -> tuple[GPUBuffer, memoryview] | None:
        """A buffer that is ordinary memory of this process, if the driver can make one.

        A copy to it has arrived once a download of the same submit is mapped. The memory outlasts the device.
        """
        return None

    def write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None:
        """Takes effect at the next submit, after all earlier ones."""
        self._begin_counted()
        self._write(buffer, offset, data)
        if tally.WRITES not in self._expected.flags:
            self._write(self.tally, 4 * tally.WRITES, _ONE)
            self._expected.count(tally.WRITES, 0)
        self._is_counted = True

    @abc.abstractmethod
    def _write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None: ...

    @abc.abstractmethod
    def layout(self, writes: Sequence[bool], has_params: bool) -> Layout:
        """Storage buffers, writable where `writes` says, and with `has_params` a uniform behind them."""

    @abc.abstractmethod
    def pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        """Compiles. Several threads may do so at once."""

    @abc.abstractmethod
    def group(self, layout: Layout, bindings: Sequence[Binding]) -> BindGroup: ...

    def encode(self, commands: Commands) -> Encoded:
        return self.encode_counted(self.counted(commands))

    def counted(self, commands: Commands, whole: bool = False) -> Sequence[Commands]:
        """The pieces to encode, each with what adds it to the tally. They serve any number of calls.

        `whole` gives those that cost the host least, even if the GPU then starts later.
        """
        counted: list[Commands] = []
        pieces = commands.pieces(() if whole else self._early_cuts(len(commands.launches)))
        for before, launches, after, clears, _ in pieces:
            if self.submits_whole:
                counted.append(Commands(before, [self._count, *launches], after, clears))
                continue
            if not counted:
                before = [*before, (self._one, 0, self.tally, 4 * tally.BEFORE_PASS, 4)]
            counted.append(Commands(before, [*launches, self._count], after, clears))
        return counted

    def encode_counted(self, pieces: Sequence[Commands]) -> Encoded:
        encoded = self._encode(pieces)
        encoded.flag = None if self.submits_whole else tally.BEFORE_PASS
        encoded.passes = len(pieces)
        return encoded

    def encode_copies(self, copies: Sequence[Copy], receipt: tuple[GPUBuffer, int] | None = None) -> Encoded:
        """Spares the pass, so at most two of these may follow each other.

        `receipt` is the place of one that was made just before, and will then cover these copies too.
        """
        if self.submits_whole:
            return self._encode([Commands(copies)])
        flag = next(self._flags_apart)
        copies = [*copies, (self._one, 0, self.tally, 4 * flag, 4)]
        if receipt:
            buffer, offset = receipt
            copies.append((self._one, 0, buffer, offset + 4 * tally.BEHIND_RECEIPT, 4))
        encoded = self._encode([Commands(copies)])
        encoded.flag = flag
        return encoded

    def _early_cuts(self, launches: int) -> Iterable[int]:
        """Further cuts, by which the GPU starts sooner."""
        return ()

    @abc.abstractmethod
    def _encode(self, pieces: Sequence[Commands]) -> Encoded: ...

    @abc.abstractmethod
    def seal(self, encoded: Encoded, preserved: Sequence[GPUBuffer]) -> None:
        """Does now the host's work that submitting `encoded` would do, if the driver can.

        If they are dropped instead, sealed commands may still run at a later `sweep`, after which the
        `preserved` buffers are put back. What else they write must not matter, and their upload and
        download buffers must be dropped with them.
        """

    @abc.abstractmethod
    def sweep(self) -> None:
        """Frees the commands that were sealed and dropped. No call may be half submitted."""

    def submit(self, encoded: Sequence[Encoded]) -> int:
        """Gives what a receipt at their end must add up to. An interrupt finds all submitted, or none."""
        self._begin_counted()
        self._submit(encoded)
        for each in encoded:
            self._expected.count(each.flag, each.passes)
        self._is_counted = True
        return self._expected.total

    @abc.abstractmethod
    def _submit(self, encoded: Sequence[Encoded]) -> None: ...

    def _begin_counted(self) -> None:
        if self.failure:
            raise DeviceError(self.failure)
        if not self._is_counted:
            # Nobody knows whether the interrupted work was submitted, so the GPU takes the host's count.
            self._expected = tally.Tally(self._expected.total)
            words = np.zeros(tally.NBYTES // 4, np.uint32)
            words[tally.COUNT] = self._expected.total % 2**32
            self._write(self.tally, 0, words)
        self._is_counted = False

    def check(self, view: Bytes, offset: int, total: int) -> None:
        """Raises unless the receipt at this place shows that all work before it has run.

        Any weight or state may then be wrong, so the device is given up.
        """
        if (sum(tally.WORDS.unpack_from(view.data, offset)) - total) % 2**32:
            self.failure = _SKIPPED
            raise DeviceError(self.failure)

    @property
    @abc.abstractmethod
    def submission(self) -> int:
        """Changes with each submit that reached the GPU, even if an interrupt came just after."""

    @abc.abstractmethod
    def map(self, buffer: GPUBuffer) -> None:
        """Asks to map an upload or download buffer after the work so far."""

    @abc.abstractmethod
    def wait(self, buffer: GPUBuffer) -> None:
        """Returns once the buffer is mapped. A Ctrl-C ends the wait."""

    @abc.abstractmethod
    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        """Copies into a mapped buffer."""

    def fill(self, buffer: GPUBuffer, nbytes: int, write: Callable[[Bytes], None]) -> None:
        """Has `write` set the first bytes of a mapped buffer, in place if the driver allows that."""
        write(data := np.empty(nbytes, np.uint8))
        self.put(buffer, 0, data)

    @abc.abstractmethod
    def view(self, buffer: GPUBuffer) -> Bytes:
        """All of a mapped download buffer, until it is unmapped or dropped."""

    @abc.abstractmethod
    def unmap(self, buffer: GPUBuffer) -> None: ...

    @abc.abstractmethod
    def _stamp(self, launches: Sequence[Launch], stamps: GPUBuffer) -> None:
        """Runs the launches with a timestamp before and after each.

        Metal gives zeros for timestamps that are resolved before their encoder has finished.
        """

    @abc.abstractmethod
    def _tick(self) -> float:
        """The nanoseconds in a timestamp's unit."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """From now on, dropping a handle calls nothing. In a forked child, that could wait for ever."""

    def run(self, commands: Commands) -> None:
        """Submits without waiting."""
        self.submit([self.encode(commands)])

    def read(self, buffer: GPUBuffer, out: Bytes) -> None:
        """Fills `out` from the start of `buffer`, once the work so far is done."""
        staging = self.buffer(tally.NBYTES + out.size, Usage.DOWNLOAD)
        data: Copy = (buffer, 0, staging, tally.NBYTES, out.size + -out.size % 4)
        receipt: Copy = (self.tally, 0, staging, 0, tally.NBYTES)
        total = self.submit([self.encode(Commands(after=[data, receipt]))])
        self.map(staging)
        self.wait(staging)
        view = self.view(staging)
        self.check(view, 0, total)
        copy_bytes(out, view[tally.NBYTES :][: out.size], staging)

    def drain(self) -> None:
        """Waits for the work so far."""
        self.read(self.zeros, np.empty(4, np.uint8))

    def finish(self) -> None:
        """Waits for all work, and gives back the memory of everything that was dropped."""
        self.sweep()
        self.drain()

    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Runs the launches, and gives the seconds that the GPU spent on each, or 0 where it does not say."""
        seconds: list[float] = []
        for first in range(0, len(launches), _MAX_TIMED):
            starts, ends = self._stamps(launches[first : first + _MAX_TIMED]).T
            ticks = np.where(starts == 0, 0, np.maximum(ends - starts, 0))
            seconds += (ticks * self._tick() * 1e-9).tolist()
        return seconds

    def _stamps(self, launches: Sequence[Launch]) -> NDArray[np.int64]:
        """A row for each launch, with its start and its end."""
        stamps = np.empty(2 * len(launches), np.int64)
        resolved = self.buffer(stamps.nbytes, Usage.TIMESTAMPS)
        self._stamp(launches, resolved)
        self.read(resolved, stamps.view(np.uint8))
        return stamps.reshape(-1, 2)

    def _explain(self, text: str, out_of_memory: bool = False) -> DeviceError:
        """An implementation's message in the user's terms. wgpu tells some causes only by its wording."""
        if "is lost" in text:
            self.failure = LOST
            return DeviceError(LOST)
        if out_of_memory or "enough memory" in text or "ut of memory" in text:
            return DeviceError(
                "The GPU is out of memory. Close other programs, pass smaller inputs, or quantize the model."
            )
        return DeviceError(f"The GPU refused the work: {text.strip()}")


def submits(pieces: Iterable[Sequence[T]]) -> list[list[T]]:
    """The pieces of several `Encoded`, by the submit that they go in."""
    grouped: list[list[T]] = [[]]
    for first, *later in pieces:
        grouped[-1].append(first)
        grouped += [[piece] for piece in later]
    return grouped
