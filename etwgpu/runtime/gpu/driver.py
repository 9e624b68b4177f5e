"""The few things that a player asks of a device, through wgpu-py's public API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import wgpu
from numpy.typing import NDArray

from etwgpu.errors import DeviceError

GPUBuffer: TypeAlias = wgpu.GPUBuffer
Bytes: TypeAlias = NDArray[np.uint8]
# Source, its offset, destination, its offset, bytes.
Copy: TypeAlias = tuple[GPUBuffer, int, GPUBuffer, int, int]
# Pipeline, bind group, and the grid's x and y.
Launch: TypeAlias = tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroup, int, int]
# Buffer, offset, bytes.
Binding: TypeAlias = tuple[GPUBuffer, int, int]

_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
UNIFORM = _USAGE.UNIFORM | _USAGE.COPY_DST
UPLOAD = _USAGE.MAP_WRITE | _USAGE.COPY_SRC
DOWNLOAD = _USAGE.MAP_READ | _USAGE.COPY_DST
_MAX_QUERIES = 4096


class Commands(NamedTuple):
    """Copies, one compute pass, and more copies."""

    before: Sequence[Copy] = ()
    launches: Sequence[Launch] = ()
    after: Sequence[Copy] = ()


def explain(error: Exception) -> DeviceError:
    text = str(error)
    if "is lost" in text:
        return DeviceError("The GPU was lost: its driver was reset or removed. Restart the process.")
    if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in text or "ut of memory" in text:
        return DeviceError(
            "The GPU is out of memory. Close other programs, pass smaller inputs, or quantize the model."
        )
    return DeviceError(f"The GPU refused the work: {text.strip()}")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        raise explain(error) from None


class Driver:
    """Buffers are freed by dropping them, never destroyed: submitting a destroyed one aborts."""

    # Nanoseconds in a timestamp's unit.
    tick = 1.0
    # Whether what `encode` gives is freed if it is never submitted.
    drops_commands = False

    def __init__(self, gpu: wgpu.GPUDevice) -> None:
        self.gpu = gpu
        self.zeros = self.buffer(16)

    def buffer(self, nbytes: int, usage: int = STORAGE) -> GPUBuffer:
        # A binding of no bytes aborts the process.
        with explained():
            return self.gpu.create_buffer(size=max(nbytes + -nbytes % 16, 16), usage=usage)

    def write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None:
        """Takes effect at the next submit, after all earlier ones."""
        with explained():
            self.gpu.queue.write_buffer(buffer, offset, data)

    def module(self, source: str, trusted: bool) -> wgpu.GPUShaderModule:
        return self.gpu.create_shader_module(code=source)

    def group(self, layout: wgpu.GPUBindGroupLayout, bindings: Sequence[Binding]) -> wgpu.GPUBindGroup:
        entries = [
            {"binding": i, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for i, (buffer, offset, size) in enumerate(bindings)
        ]
        with explained():
            return self.gpu.create_bind_group(layout=layout, entries=entries)

    def encode(self, commands: Commands) -> Any:
        """Something that `submit` takes once."""
        with explained():
            encoder = self.gpu.create_command_encoder()
            for copy in commands.before:
                encoder.copy_buffer_to_buffer(*copy)
            if commands.launches:
                _compute(encoder.begin_compute_pass(), commands.launches)
            for copy in commands.after:
                encoder.copy_buffer_to_buffer(*copy)
            return encoder.finish()

    def clear(self, buffers: Sequence[GPUBuffer]) -> None:
        with explained():
            encoder = self.gpu.create_command_encoder()
            for buffer in buffers:
                encoder.clear_buffer(buffer)
            self.submit([encoder.finish()])

    def submit(self, encoded: Sequence[Any]) -> None:
        # A submit to a lost device aborts the process, where a write raises.
        self.write(self.zeros, 0, np.zeros(4, np.uint8))
        self.gpu.queue.submit(encoded)

    def map(self, buffer: GPUBuffer) -> Any:
        """Asks to map an upload or download buffer after the work so far; gives `wait`'s ticket."""
        with explained():
            return buffer.map_async(wgpu.MapMode.READ if buffer.usage == DOWNLOAD else wgpu.MapMode.WRITE)

    def wait(self, ticket: Any) -> None:
        try:
            ticket.sync_wait()
        except RuntimeError as error:
            raise explain(error) from None

    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        buffer.write_mapped(data, offset)

    def get(self, buffer: GPUBuffer, offset: int, out: Bytes) -> None:
        mapped = buffer.read_mapped(offset, out.size + -out.size % 4, copy=False)
        memoryview(out)[:] = memoryview(mapped)[: out.size]  # type: ignore[arg-type]

    def unmap(self, buffer: GPUBuffer) -> None:
        with explained():
            buffer.unmap()

    def read(self, buffer: GPUBuffer, out: Bytes) -> None:
        """Fills `out` from the start of `buffer`, once the work so far is done."""
        staging = self.buffer(out.size, DOWNLOAD)
        self.submit([self.encode(Commands([(buffer, 0, staging, 0, out.size + -out.size % 4)]))])
        self.wait(self.map(staging))
        self.get(staging, 0, out)

    def finish(self) -> None:
        """Waits for all work, which also gives back the memory of dropped buffers."""
        self.read(self.zeros, np.empty(4, np.uint8))

    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Runs the launches, and gives the seconds that the GPU spent on each."""
        seconds: list[float] = []
        for first in range(0, len(launches), _MAX_QUERIES // 2):
            batch = launches[first : first + _MAX_QUERIES // 2]
            stamps = np.empty(2 * len(batch), np.int64)
            resolved = self.buffer(stamps.nbytes, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
            with explained():
                queries = self.gpu.create_query_set(type="timestamp", count=stamps.size)
                encoder = self.gpu.create_command_encoder()
                for i, launch in enumerate(batch):
                    writes = wgpu.ComputePassTimestampWrites(
                        query_set=queries,
                        beginning_of_pass_write_index=2 * i,
                        end_of_pass_write_index=2 * i + 1,
                    )
                    _compute(encoder.begin_compute_pass(timestamp_writes=writes), [launch])
                encoder.resolve_query_set(queries, 0, stamps.size, resolved, 0)
                self.submit([encoder.finish()])
            self.read(resolved, stamps.view(np.uint8))
            seconds += (np.maximum(stamps[1::2] - stamps[::2], 0) * self.tick * 1e-9).tolist()
        return seconds


def _compute(compute: wgpu.GPUComputePassEncoder, launches: Sequence[Launch]) -> None:
    for pipeline, group, x, y in launches:
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(x, y)
    compute.end()
