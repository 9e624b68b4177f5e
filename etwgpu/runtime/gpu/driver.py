"""What the runtime asks of a WebGPU implementation, and the handles that it gets back."""

import abc
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import MatrixShape

# The optional features that etwgpu can use.
FEATURES = ("shader-f16", "subgroup", "timestamp-query")
_MAX_QUERIES = 4096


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
    """Commands that can be submitted once."""


Bytes: TypeAlias = NDArray[np.uint8]
# Source, its offset, destination, its offset, bytes.
Copy: TypeAlias = tuple[GPUBuffer, int, GPUBuffer, int, int]
# The last two are the grid's x and y.
Launch: TypeAlias = tuple[Pipeline, BindGroup, int, int]
# Buffer, offset, bytes.
Binding: TypeAlias = tuple[GPUBuffer, int, int]


class Commands(NamedTuple):
    """Copies, one compute pass, and more copies; then buffers to fill with zeros."""

    before: Sequence[Copy] = ()
    launches: Sequence[Launch] = ()
    after: Sequence[Copy] = ()
    clears: Sequence[GPUBuffer] = ()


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

    def __init__(self) -> None:
        self.zeros = self.buffer(16)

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

    @abc.abstractmethod
    def write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None:
        """Takes effect at the next submit, after all earlier ones."""

    @abc.abstractmethod
    def layout(self, writes: Sequence[bool], has_params: bool) -> Layout:
        """Storage buffers, writable where `writes` says, and with `has_params` a uniform behind them."""

    @abc.abstractmethod
    def pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        """Compiles. Several threads may do so at once."""

    @abc.abstractmethod
    def group(self, layout: Layout, bindings: Sequence[Binding]) -> BindGroup: ...

    @abc.abstractmethod
    def encode(self, commands: Commands) -> Encoded: ...

    def encode_whole(self, commands: Commands) -> Encoded:
        """The same, at the least cost to the host, even if the GPU then starts later."""
        return self.encode(commands)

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

    @abc.abstractmethod
    def submit(self, encoded: Sequence[Encoded]) -> None: ...

    @property
    @abc.abstractmethod
    def submission(self) -> int:
        """Changes with each submit that reached the GPU, even if an interrupt came just after."""

    @abc.abstractmethod
    def map(self, buffer: GPUBuffer) -> None:
        """Asks to map an upload or download buffer after the work so far."""

    @abc.abstractmethod
    def wait(self, buffer: GPUBuffer) -> None:
        """Returns once the buffer is mapped."""

    @abc.abstractmethod
    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        """Copies into a mapped buffer."""

    @abc.abstractmethod
    def get(self, buffer: GPUBuffer, offset: int, out: Bytes) -> None:
        """Copies out of a mapped buffer."""

    @abc.abstractmethod
    def unmap(self, buffer: GPUBuffer) -> None: ...

    @abc.abstractmethod
    def _stamp(self, launches: Sequence[Launch], stamps: GPUBuffer) -> float:
        """Runs the launches with a timestamp before and after each, and gives a tick's nanoseconds."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """From now on, dropping a handle calls nothing. In a forked child, that could wait for ever."""

    def run(self, commands: Commands) -> None:
        """Submits without waiting."""
        self.submit([self.encode(commands)])

    def read(self, buffer: GPUBuffer, out: Bytes) -> None:
        """Fills `out` from the start of `buffer`, once the work so far is done."""
        staging = self.buffer(out.size, Usage.DOWNLOAD)
        self.run(Commands([(buffer, 0, staging, 0, out.size + -out.size % 4)]))
        self.map(staging)
        self.wait(staging)
        self.get(staging, 0, out)

    def drain(self) -> None:
        """Waits for the work so far."""
        self.read(self.zeros, np.empty(4, np.uint8))

    def finish(self) -> None:
        """Waits for all work, and gives back the memory of everything that was dropped."""
        self.sweep()
        self.drain()

    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Runs the launches, and gives the seconds that the GPU spent on each."""
        seconds: list[float] = []
        for first in range(0, len(launches), _MAX_QUERIES // 2):
            batch = launches[first : first + _MAX_QUERIES // 2]
            stamps = np.empty(2 * len(batch), np.int64)
            resolved = self.buffer(stamps.nbytes, Usage.TIMESTAMPS)
            tick = self._stamp(batch, resolved)
            self.read(resolved, stamps.view(np.uint8))
            seconds += (np.maximum(stamps[1::2] - stamps[::2], 0) * tick * 1e-9).tolist()
        return seconds


def explain(text: str, out_of_memory: bool = False) -> DeviceError:
    """An implementation's message in the user's terms. wgpu tells some causes only by its wording."""
    if "is lost" in text:
        return DeviceError("The GPU was lost: its driver was reset or removed. Restart the process.")
    if out_of_memory or "enough memory" in text or "ut of memory" in text:
        return DeviceError(
            "The GPU is out of memory. Close other programs, pass smaller inputs, or quantize the model."
        )
    return DeviceError(f"The GPU refused the work: {text.strip()}")
