"""A Driver through wgpu-py's public API. It is slower, but works with any version of the library."""

import contextlib
import ctypes
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import wgpu
from numpy.typing import NDArray

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.runtime.gpu.driver import (
    FEATURES,
    Adapter,
    BindGroup,
    Binding,
    Bytes,
    Commands,
    Driver,
    Encoded,
    GPUBuffer,
    Handle,
    Launch,
    Layout,
    Pipeline,
    Usage,
    submits,
)

H = TypeVar("H", bound=Handle)
_CALIBRATION_SECONDS = 0.1


def adapters() -> list[Adapter]:
    try:
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (OSError, RuntimeError, AttributeError) as error:
        raise DeviceError(
            f"wgpu cannot load its library: {error}. Install wgpu again, or unset WGPU_LIB_PATH."
        ) from error
    # Starting OpenGL takes most of a second. This fails if another library has set wgpu up already.
    with contextlib.suppress(RuntimeError, KeyError):
        set_instance_extras(backends=["Primary"], flags=["Empty"])
    # The subgroup sizes in wgpu-py's `info` are the same for every adapter.
    return [
        _Adapter(
            {**raw.info, "driver": _Adapter.driver}, frozenset(FEATURES) & raw.features, raw.limits, 0, raw
        )
        for raw in wgpu.gpu.enumerate_adapters_sync()
    ]


@dataclass(eq=False)
class _Adapter(Adapter):
    driver = "wgpu"
    raw: wgpu.GPUAdapter

    def open(self, features: Sequence[str], limits: Mapping[str, int]) -> Driver:
        try:
            gpu = self.raw.request_device_sync(required_features=features, required_limits=dict(limits))
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{self.name} could not be opened: {error}") from None
        return WgpuPy(gpu)


class WgpuPy(Driver):
    """Commands are only noted until their submit, since wgpu-native does not free those it has finished."""

    name = f"wgpu-py {wgpu.__version__}, through its public API"

    def __init__(self, gpu: wgpu.GPUDevice) -> None:
        self.gpu = gpu
        self.limits = gpu.limits
        self._submission = 0
        self._handles = weakref.WeakSet[Handle]()
        super().__init__()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except wgpu.GPUError as error:
            raise self._explain(str(error), isinstance(error, wgpu.GPUOutOfMemoryError)) from None

    def _own(self, handle: H) -> H:
        self._handles.add(handle)
        return handle

    def abandon(self) -> None:
        # wgpu-py releases an object with its last reference, so each gets one that is never given up.
        for kept in (self, *self._handles):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))

    def _buffer(self, size: int, usage: Usage) -> GPUBuffer:
        with self._explained():
            return self._own(GPUBuffer(self.gpu.create_buffer(size=size, usage=int(usage)), size, usage))

    def _write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None:
        with self._explained():
            self.gpu.queue.write_buffer(buffer.raw, offset, data)

    def layout(self, writes: Sequence[bool], has_params: bool) -> Layout:
        kinds = ["storage" if write else "read-only-storage" for write in writes]
        if has_params:
            kinds.append("uniform")
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(kinds)
        ]
        with self._explained():
            group = self.gpu.create_bind_group_layout(entries=entries)
            return self._own(Layout((group, self.gpu.create_pipeline_layout(bind_group_layouts=[group]))))

    def pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        with self._explained():
            stage = {"module": self.gpu.create_shader_module(code=shader.source), "entry_point": "main"}
            raw = self.gpu.create_compute_pipeline(layout=layout.raw[1], compute=stage)
        return self._own(Pipeline(raw, layout))

    def group(self, layout: Layout, bindings: Sequence[Binding]) -> BindGroup:
        entries = [
            {"binding": i, "resource": {"buffer": buffer.raw, "offset": offset, "size": size}}
            for i, (buffer, offset, size) in enumerate(bindings)
        ]
        with self._explained():
            return self._own(BindGroup(self.gpu.create_bind_group(layout=layout.raw[0], entries=entries)))

    def _encode(self, pieces: Sequence[Commands]) -> Encoded:
        return Encoded(pieces)

    def seal(self, encoded: Encoded, preserved: Sequence[GPUBuffer]) -> None:
        pass

    def sweep(self) -> None:
        pass

    def _submit(self, encoded: Sequence[Encoded]) -> None:
        with self._explained():
            encoders = []
            for pieces in submits(each.raw for each in encoded):
                encoders.append(self.gpu.create_command_encoder())
                for piece in pieces:
                    _record(encoders[-1], piece)
            before = self._submission
            try:
                for encoder in encoders:
                    self._run(encoder)
            except KeyboardInterrupt:
                if done := self._submission - before:
                    for encoder in encoders[done:]:
                        self._run(encoder)
                raise

    def _run(self, encoder: wgpu.GPUCommandEncoder) -> None:
        self._require_device()
        self.gpu.queue.submit([encoder.finish()])
        self._submission += 1

    def _require_device(self) -> None:
        """On a lost device a submit aborts the process and a wait never ends, where a write raises."""
        self._write(self.zeros, 0, np.zeros(4, np.uint8))

    @property
    def submission(self) -> int:
        return self._submission

    def map(self, buffer: GPUBuffer) -> None:
        mode = wgpu.MapMode.READ if buffer.usage is Usage.DOWNLOAD else wgpu.MapMode.WRITE
        with self._explained():
            buffer.mapping = buffer.raw.map_async(mode)

    def wait(self, buffer: GPUBuffer) -> None:
        self._require_device()
        try:
            buffer.mapping.sync_wait()
        except RuntimeError as error:
            raise self._explain(str(error)) from None

    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        buffer.raw.write_mapped(data, offset)

    def view(self, buffer: GPUBuffer) -> Bytes:
        return np.frombuffer(buffer.raw.read_mapped(copy=False), np.uint8)

    def unmap(self, buffer: GPUBuffer) -> None:
        with self._explained():
            buffer.raw.unmap()

    def _stamp(self, launches: Sequence[Launch], stamps: GPUBuffer) -> None:
        with self._explained():
            queries = self.gpu.create_query_set(type="timestamp", count=2 * len(launches))
            encoder = self.gpu.create_command_encoder()
            for i, launch in enumerate(launches):
                writes = wgpu.ComputePassTimestampWrites(
                    query_set=queries, beginning_of_pass_write_index=2 * i, end_of_pass_write_index=2 * i + 1
                )
                _compute(encoder.begin_compute_pass(timestamp_writes=writes), [launch])
            self._run(encoder)
            self.drain()
            encoder = self.gpu.create_command_encoder()
            encoder.resolve_query_set(queries, 0, 2 * len(launches), stamps.raw, 0)
            self._run(encoder)

    def _tick(self) -> float:
        return self._measured_tick

    @cached_property
    def _measured_tick(self) -> float:
        """wgpu-py does not tell it, so two timestamps are compared with the host's clock."""
        pipeline, group, _, _ = self._count

        def moment() -> tuple[int, int]:
            return time.perf_counter_ns(), int(self._stamps([(pipeline, group, 0, 0)])[0, 0])

        # The first takes longer to reach the GPU.
        moment()
        host_start, start = moment()
        time.sleep(_CALIBRATION_SECONDS)
        host_end, end = moment()
        return (host_end - host_start) / (end - start) if end > start else 0.0


def _record(encoder: wgpu.GPUCommandEncoder, commands: Commands) -> None:
    for buffer in commands.clears:
        encoder.clear_buffer(buffer.raw)
    for source, start, target, at, size in commands.before:
        encoder.copy_buffer_to_buffer(source.raw, start, target.raw, at, size)
    if commands.launches:
        _compute(encoder.begin_compute_pass(), commands.launches)
    for source, start, target, at, size in commands.after:
        encoder.copy_buffer_to_buffer(source.raw, start, target.raw, at, size)


def _compute(compute: wgpu.GPUComputePassEncoder, launches: Sequence[Launch]) -> None:
    for pipeline, group, x, y in launches:
        compute.set_pipeline(pipeline.raw)
        compute.set_bind_group(0, group.raw)
        compute.dispatch_workgroups(x, y)
    compute.end()
