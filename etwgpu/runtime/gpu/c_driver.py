"""A Driver over any library that implements webgpu.h. A subclass adds what the header leaves open."""

import abc
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_size_t, c_uint32, c_void_p, pointer
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, filterfalse, starmap
from operator import attrgetter, itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.runtime.gpu import webgpu_h as h
from etwgpu.runtime.gpu.copying import copy_bytes
from etwgpu.runtime.gpu.driver import (
    LOST,
    Adapter,
    BindGroup,
    Binding,
    Bytes,
    Commands,
    Copy,
    Driver,
    GPUBuffer,
    Launch,
    Layout,
    Pipeline,
    Usage,
    submits,
)

# Waking from a sleep in the graphics driver can cost more than a small model takes to run.
SPIN_SECONDS = 0.02

# ctypes makes a class for each length of an array, so one long enough for all stands in.
_AnyBytes = ctypes.c_char * (1 << 40)
_NO_OFFSETS = c_size_t(0)


class Reference(c_void_p):
    """A pointer to an object of the library, which is released when this is dropped."""

    release: Callable[["Reference"], None] | None = None
    driver: "CDriver"
    # The same pointer for cffi, where a driver needs it.
    typed: Any

    def __del__(self) -> None:
        if self.release and not self.driver.abandoned:
            self.release(self)


class MapRequest:
    """The requests to map one buffer. It must outlive the callback of the latest."""

    def __init__(self, usage: Usage) -> None:
        self.mode = h.MAP_READ if usage is Usage.DOWNLOAD else h.MAP_WRITE
        self.future = h.Future()
        # From just before a request until just after the buffer is unmapped.
        self.active = False
        # A Ctrl-C would land in a callback written in Python, and both it and the answer would be lost.
        # An exception's `__init__` is a builtin that keeps its arguments, the status first, in `args`.
        self.answer = Exception()
        callback = h.MapCallback(self.answer.__init__)  # type: ignore[misc]
        self.callback = h.MapCallbackInfo(mode=h.CALLBACK_ALLOW_PROCESS_EVENTS, callback=callback)


@dataclass(eq=False)
class CAdapter(Adapter):
    library: h.Library
    instance: int
    raw: int
    # The library's number for each feature.
    codes: Mapping[str, int]

    @classmethod
    def describe(cls, library: h.Library, instance: int, raw: int, codes: Mapping[str, int]) -> Self:
        library.wgpuAdapterGetInfo(raw, found := h.AdapterInfo())
        texts = ("vendor", "architecture", "device", "description")
        info = {
            **{name: h.read_text(getattr(found, name)) for name in texts},
            "vendor_id": found.vendor_id,
            "device_id": found.device_id,
            "adapter_type": h.ADAPTER_TYPES.get(found.adapter_type, "Unknown"),
            "backend_type": h.BACKEND_TYPES.get(found.backend_type, "Unknown"),
            "driver": cls.driver,
        }
        library.wgpuAdapterInfoFreeMembers(found)
        features = frozenset(name for name, code in codes.items() if library.wgpuAdapterHasFeature(raw, code))
        limits = h.read_limits(library.wgpuAdapterGetLimits, raw)
        return cls(info, features, limits, found.subgroup_min_size, library, instance, raw, codes)


class CDriver(Driver):
    """`features` are the library's numbers, and `chain` extends the device's descriptor."""

    def __init__(
        self, adapter: CAdapter, features: Sequence[int], limits: Mapping[str, int], chain: Any = None
    ) -> None:
        self.library = adapter.library
        self.abandoned = False
        # A software driver needs the core that spinning would take.
        self._spin = 0.0 if adapter.software else SPIN_SECONDS
        # The library reports an error in the thread whose call caused it, before that call returns.
        self._errors: dict[int, DeviceError] = {}
        self._on_error = h.ErrorCallback(self._note_error)
        self._on_loss = h.ErrorCallback(self._note_loss)
        self._mappings: set[MapRequest] = set()
        # Each submit appends a new number.
        self._submissions = deque([0], maxlen=1)
        self._numbers = count(1)
        self.device = c_void_p(self._request_device(adapter, features, limits, chain))
        self.queue = c_void_p(self.library.wgpuDeviceGetQueue(self.device))
        self.limits = h.read_limits(self.library.wgpuDeviceGetLimits, self.device.value or 0)
        super().__init__()

    @abc.abstractmethod
    def _run(self, encoder: Reference) -> None:
        """Submits what is in the encoder, past the tally."""

    @abc.abstractmethod
    def _require_device(self) -> None:
        """Raises if the device is lost."""

    @abc.abstractmethod
    def _poll(self) -> None:
        """Runs the callbacks that are due, without waiting."""

    @abc.abstractmethod
    def _sleep(self, request: MapRequest, waited: float) -> None:
        """Waits a little for the request's answer, and runs the callbacks that are due.

        Python sees a Ctrl-C only between two sleeps. `waited` is the seconds so far.
        """

    def _module(self, descriptor: Any, trusted: bool) -> int:
        return int(self.library.wgpuDeviceCreateShaderModule(self.device, descriptor))

    def _request_device(
        self, adapter: CAdapter, features: Sequence[int], limits: Mapping[str, int], chain: Any
    ) -> int:
        answers: list[tuple[int, str]] = []

        def answer(status: int, device: int, message: Any, *userdata: object) -> None:
            answers.append((device if status == h.SUCCESS else 0, h.read_text(message)))

        descriptor = h.DeviceDescriptor(
            next=chain,
            feature_count=len(features),
            features=(c_uint32 * len(features))(*features),
            limits=pointer(h.Limits(**{**adapter.limits, **limits})),
            lost=h.LostCallbackInfo(mode=h.CALLBACK_ALLOW_SPONTANEOUS, callback=self._on_loss),
            error=h.ErrorCallbackInfo(callback=self._on_error),
        )
        request = h.DeviceCallbackInfo(
            mode=h.CALLBACK_ALLOW_PROCESS_EVENTS, callback=h.DeviceCallback(answer)
        )
        self.library.wgpuAdapterRequestDevice(adapter.raw, descriptor, request)
        self.library.wgpuInstanceProcessEvents(adapter.instance)
        device, message = answers[0] if answers else (0, "the request was interrupted")
        if not device:
            raise DeviceError(f"{adapter.name} could not be opened: {message}")
        return device

    def _note_error(self, device: int, kind: int, message: Any, *userdata: object) -> None:
        error = self._explain(h.read_text(message), kind == h.ERROR_OUT_OF_MEMORY)
        self._errors.setdefault(threading.get_ident(), error)

    def _note_loss(self, *arguments: object) -> None:
        self.failure = LOST
        self._errors[threading.get_ident()] = DeviceError(LOST)

    def _check(self) -> None:
        """Raises the first error of this thread's calls since the last check."""
        if self._errors and threading.get_ident() in self._errors:
            raise self._errors.pop(threading.get_ident())

    def _own(self, address: int, release: Callable[[Reference], None]) -> Reference:
        """Takes what a call has just made. If that failed, it is an invalid object, and is dropped."""
        reference = Reference(address)
        reference.driver = self
        reference.release = release
        self._check()
        return reference

    def abandon(self) -> None:
        self.abandoned = True

    def _buffer(self, size: int, usage: Usage) -> GPUBuffer:
        made = self.library.wgpuDeviceCreateBuffer(self.device, h.BufferDescriptor(usage=usage, size=size))
        return GPUBuffer(self._own(made, self.library.wgpuBufferRelease), size, usage)

    def _write(self, buffer: GPUBuffer, offset: int, data: NDArray[Any]) -> None:
        data = np.ascontiguousarray(data)
        self.library.wgpuQueueWriteBuffer(self.queue, buffer.raw, offset, data.ctypes.data, data.nbytes)
        self._check()

    def layout(self, writes: Sequence[bool], has_params: bool) -> Layout:
        library = self.library
        kinds = [h.BINDING_STORAGE if write else h.BINDING_READ_ONLY_STORAGE for write in writes]
        if has_params:
            kinds.append(h.BINDING_UNIFORM)
        entries = (h.LayoutEntry * len(kinds))()
        for i, kind in enumerate(kinds):
            entries[i] = h.LayoutEntry(
                binding=i, visibility=h.STAGE_COMPUTE, buffer=h.BufferLayout(type=kind)
            )
        descriptor = h.GroupLayoutDescriptor(count=len(kinds), entries=entries)
        made = library.wgpuDeviceCreateBindGroupLayout(self.device, descriptor)
        group = self._own(made, library.wgpuBindGroupLayoutRelease)
        descriptor = h.PipelineLayoutDescriptor(count=1, groups=(c_void_p * 1)(group.value))
        made = library.wgpuDeviceCreatePipelineLayout(self.device, descriptor)
        return Layout((group, self._own(made, library.wgpuPipelineLayoutRelease)))

    def pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        library = self.library
        source = h.ShaderSourceWGSL(h.Chain(type=h.STYPE_SHADER_SOURCE_WGSL), h.text(shader.source))
        made = self._module(h.ShaderModuleDescriptor(pointer(source)), shader.trusted)
        module = self._own(made, library.wgpuShaderModuleRelease)
        stage = h.ComputeState(module=module.value, entry_point=h.text("main"))
        descriptor = h.PipelineDescriptor(layout=layout.raw[1].value, compute=stage)
        made = library.wgpuDeviceCreateComputePipeline(self.device, descriptor)
        return Pipeline(self._own(made, library.wgpuComputePipelineRelease), layout)

    def group(self, layout: Layout, bindings: Sequence[Binding]) -> BindGroup:
        fields = [(None, i, buffer.raw.value, at, size) for i, (buffer, at, size) in enumerate(bindings)]
        entries = (h.GroupEntry * len(fields))(*fields)
        descriptor = h.GroupDescriptor(layout=layout.raw[0].value, count=len(fields), entries=entries)
        made = self.library.wgpuDeviceCreateBindGroup(self.device, descriptor)
        return BindGroup(self._own(made, self.library.wgpuBindGroupRelease))

    def _record(self, commands: Commands) -> Reference:
        encoder = self._encoder()
        for buffer in commands.clears:
            self.library.wgpuCommandEncoderClearBuffer(encoder, buffer.raw, 0, h.WHOLE_SIZE)
        self._copies(encoder, commands.before)
        if commands.launches:
            self._compute(encoder, commands.launches)
        self._copies(encoder, commands.after)
        self._check()
        return encoder

    def _encoder(self) -> Reference:
        made = self.library.wgpuDeviceCreateCommandEncoder(self.device, None)
        return self._own(made, self.library.wgpuCommandEncoderRelease)

    def _copies(self, encoder: Reference, copies: Sequence[Copy]) -> None:
        for source, start, target, at, size in copies:
            self.library.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source.raw, start, target.raw, at, size
            )

    def _compute(self, encoder: Reference, launches: Sequence[Launch], descriptor: Any = None) -> None:
        library = self.library
        compute = c_void_p(library.wgpuCommandEncoderBeginComputePass(encoder, descriptor))
        try:
            self._dispatch(compute, launches)
            library.wgpuComputePassEncoderEnd(compute)
        finally:
            library.wgpuComputePassEncoderRelease(compute)

    def _dispatch(self, compute: c_void_p, launches: Sequence[Launch]) -> None:
        set_pipeline = self.library.wgpuComputePassEncoderSetPipeline
        set_group = self.library.wgpuComputePassEncoderSetBindGroup
        dispatch = self.library.wgpuComputePassEncoderDispatchWorkgroups
        current = None
        for pipeline, group, x, y in launches:
            if pipeline is not current:
                set_pipeline(compute, pipeline.raw)
                current = pipeline
            set_group(compute, 0, group.raw, _NO_OFFSETS, None)
            dispatch(compute, x, y, 1)

    def _submit_finished(self, pieces: Iterable[Sequence[int]]) -> None:
        """Takes the command buffers of each `Encoded`."""
        self._require_device()
        calls = [(self.queue, len(each), (c_void_p * len(each))(*each)) for each in submits(pieces)]
        # No bytecode runs from the first submit until the count, so a Ctrl-C finds all done or nothing.
        numbered = zip(starmap(self.library.wgpuQueueSubmit, calls), self._numbers)
        self._submissions.extend(map(itemgetter(1), numbered))
        self._check()

    @property
    def submission(self) -> int:
        return self._submissions[0]

    def map(self, buffer: GPUBuffer) -> None:
        if buffer.mapping is None:
            self._mappings = set(filterfalse(attrgetter("answer.args"), self._mappings))
            buffer.mapping = MapRequest(buffer.usage)
        mapping: MapRequest = buffer.mapping
        mapping.answer.args = ()
        mapping.active = True
        self._mappings.add(mapping)
        mapping.future = self.library.wgpuBufferMapAsync(
            buffer.raw, mapping.mode, 0, buffer.size, mapping.callback
        )
        self._check()

    def wait(self, buffer: GPUBuffer) -> None:
        answer = buffer.mapping.answer
        if not answer.args:
            began = time.perf_counter()
            deadline = began + self._spin
            while not answer.args and time.perf_counter() < deadline:
                self._poll()
            while not answer.args:
                self._sleep(buffer.mapping, time.perf_counter() - began)
        if answer.args[0] != h.SUCCESS:
            self._require_device()
            raise DeviceError("The GPU did not return a result.")

    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        address = self.library.wgpuBufferGetMappedRange(buffer.raw, offset, data.size + -data.size % 4)
        copy_bytes(self._mapped(address, data.size), data, buffer)

    def fill(self, buffer: GPUBuffer, nbytes: int, write: Callable[[Bytes], None]) -> None:
        write(self._mapped(self.library.wgpuBufferGetMappedRange(buffer.raw, 0, nbytes), nbytes))

    def view(self, buffer: GPUBuffer) -> Bytes:
        return self._mapped(
            self.library.wgpuBufferGetConstMappedRange(buffer.raw, 0, buffer.size), buffer.size
        )

    def _mapped(self, address: int | None, size: int) -> Bytes:
        if not address:
            self._require_device()
            raise DeviceError("The GPU's memory could not be mapped.")
        return _memory(address, size)

    def unmap(self, buffer: GPUBuffer) -> None:
        self.library.wgpuBufferUnmap(buffer.raw)
        buffer.mapping.active = False
        self._check()

    def _stamp(self, launches: Sequence[Launch], stamps: GPUBuffer) -> None:
        library = self.library
        total = 2 * len(launches)
        made = library.wgpuDeviceCreateQuerySet(
            self.device, h.QuerySetDescriptor(type=h.QUERY_TIMESTAMP, count=total)
        )
        queries = self._own(made, library.wgpuQuerySetRelease)
        encoder = self._encoder()
        for i, launch in enumerate(launches):
            writes = h.TimestampWrites(queries=queries.value, begin=2 * i, end=2 * i + 1)
            work = [launch] if launch[2] else []
            self._compute(encoder, work, h.PassDescriptor(timestamps=pointer(writes)))
        self._run(encoder)
        self.drain()
        encoder = self._encoder()
        library.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, total, stamps.raw, 0)
        self._run(encoder)


@lru_cache(64)
def _memory(address: int, size: int) -> Bytes:
    """An array over mapped memory. Making one takes longer than most copies, and addresses recur."""
    return np.frombuffer(memoryview(_AnyBytes.from_address(address)), np.uint8, size)
