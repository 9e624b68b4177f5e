"""The driver's hot paths through wgpu-py's cffi layer. No other file touches its internals."""

import contextlib
import copy
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import numpy as np
import wgpu

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu.driver import (
    DOWNLOAD,
    Binding,
    Bytes,
    Commands,
    Driver,
    GPUBuffer,
    explain,
    explained,
)

# The releases of wgpu-py whose internals this file was tested with.
KNOWN = wgpu.version_info[:3] in {(0, 33, 0)} and sys.maxsize > 2**32
# Waking from a sleep in the graphics driver can cost more than a small model takes to run.
SPIN_SECONDS = 0.02
# One core cannot fill the bus. Below this many bytes, waking another costs more than it saves.
BYTES_PER_THREAD = 1 << 20
COPY_THREADS = min((os.cpu_count() or 1) // 2, 8)

if KNOWN:
    from wgpu.backends.wgpu_native import _api as api

    ffi, lib, NULL = api.ffi, api.lib, api.ffi.NULL
    # The same functions as `lib`, but they raise wgpu's errors.
    checked = api.libf

    def _parse_type(text: str) -> Any:
        """For each type that it meets, cffi parses the names of all types again: a second in all."""
        parser, words = copy.copy(ffi._parser), set(re.findall(r"\w+", text))
        known = parser._declarations
        parser._declarations = {key: known[key] for key in known if key.rpartition(" ")[2] in words}
        return parser.parse_type_and_quals(text)[0]

    if hasattr(getattr(ffi, "_parser", None), "_declarations"):
        ffi._parser.parse_type = _parse_type

    class _Encoded(api.GPUCommandBuffer):  # type: ignore[misc]
        """wgpu-native 29 frees a command buffer only when it is submitted.

        One that is dropped instead keeps all its buffers for ever, because the flag that says it is
        unsubmitted starts out false. That flag follows two 8-byte fields.
        """

        submitted = False

        def _release(self) -> None:
            if not self.submitted and self._internal is not None:
                ffi.cast("uint8_t *", self._internal)[16] = 1
            super()._release()


_copiers = ThreadPoolExecutor(max(COPY_THREADS, 1), "etwgpu-copy")
_settled = attrgetter("status")


def make_driver(gpu: wgpu.GPUDevice, software: bool) -> Driver:
    if not KNOWN or os.environ.get("ETWGPU_PUBLIC_API") == "1":
        return Driver(gpu)
    # A software driver needs the core that spinning would take.
    return Native(gpu, 0.0 if software else SPIN_SECONDS)


def abandon() -> None:
    """Stops wgpu-py from releasing anything: in a forked child, that waits for threads that are gone."""
    if KNOWN:
        api.libf = None


def _copy(out: Bytes, data: Bytes, owner: GPUBuffer) -> None:
    """`owner` keeps the mapped memory alive for threads that outlast a Ctrl-C."""
    threads = min(data.size // BYTES_PER_THREAD, COPY_THREADS)
    if threads < 2:
        out[:] = data
        return

    def part(start: int, owner: GPUBuffer) -> None:
        out[start : start + step] = data[start : start + step]

    step = (data.size // threads | 4095) + 1
    others = [_copiers.submit(part, start, owner) for start in range(step, data.size, step)]
    part(0, owner)
    for other in others:
        other.result()


class _Ticket:
    """A map in progress, which must outlive its callback."""

    def __init__(self, submission: int) -> None:
        self.submission = submission
        self.status: list[int] = []
        # A builtin runs no bytecode, so a Ctrl-C cannot land in it and be lost. C lets a function
        # ignore its trailing arguments.
        self.callback = ffi.callback("void(uint32_t)", self.status.append)


class Native(Driver):
    drops_commands = True

    def __init__(self, gpu: Any, spin: float) -> None:
        super().__init__(gpu)
        self.spin = spin
        self.tick = lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)
        self._device, self._queue = gpu._internal, gpu.queue._internal
        self._submission = 0
        self._tickets: list[_Ticket] = []
        self._request = ffi.new("WGPUBufferMapCallbackInfo *")
        self._request.mode = lib.WGPUCallbackMode_AllowProcessEvents

    def module(self, source: str, trusted: bool) -> Any:
        if not trusted:
            return super().module(source, trusted)
        text = ffi.new("char[]", source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *")
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        wgsl.code.data, wgsl.code.length = text, len(text) - 1
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(wgsl, "chain")})
        handle = checked.wgpuDeviceCreateShaderModuleTrusted(self._device, descriptor, 0)
        return api.GPUShaderModule("", handle, self.gpu)

    def group(self, layout: Any, bindings: Sequence[Binding]) -> Any:
        fields = [(NULL, i, buffer._internal, at, size) for i, (buffer, at, size) in enumerate(bindings)]
        entries = ffi.new("WGPUBindGroupEntry[]", fields)
        descriptor = ffi.new("WGPUBindGroupDescriptor *")
        descriptor.layout, descriptor.entries, descriptor.entryCount = layout._internal, entries, len(fields)
        with explained():
            return api.GPUBindGroup("", checked.wgpuDeviceCreateBindGroup(self._device, descriptor), self.gpu)

    def encode(self, commands: Commands) -> Any:
        # wgpu reports every mistake in these calls at the finish.
        encoder = ffi.gc(
            lib.wgpuDeviceCreateCommandEncoder(self._device, NULL), lib.wgpuCommandEncoderRelease
        )
        self._copies(encoder, commands.before)
        if commands.launches:
            self._compute(encoder, commands.launches)
        self._copies(encoder, commands.after)
        try:
            return _Encoded("", checked.wgpuCommandEncoderFinish(encoder, NULL), self.gpu)
        except wgpu.GPUError as error:
            raise explain(error) from None

    @staticmethod
    def _copies(encoder: Any, copies: Sequence[Any]) -> None:
        for source, start, target, at, size in copies:
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source._internal, start, target._internal, at, size
            )

    @staticmethod
    def _compute(encoder: Any, launches: Sequence[Any]) -> None:
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, NULL)
        set_pipeline, set_group = (
            lib.wgpuComputePassEncoderSetPipeline,
            lib.wgpuComputePassEncoderSetBindGroup,
        )
        dispatch, current = lib.wgpuComputePassEncoderDispatchWorkgroups, None
        try:
            for pipeline, group, x, y in launches:
                if pipeline is not current:
                    set_pipeline(compute, pipeline._internal)
                    current = pipeline
                set_group(compute, 0, group._internal, 0, NULL)
                dispatch(compute, x, y, 1)
            with contextlib.suppress(wgpu.GPUError):
                checked.wgpuComputePassEncoderEnd(compute)
        finally:
            lib.wgpuComputePassEncoderRelease(compute)

    def submit(self, encoded: Sequence[Any]) -> None:
        zeros: Any = self.zeros
        try:
            # A submit to a lost device aborts the process, where a write of nothing raises.
            checked.wgpuQueueWriteBuffer(self._queue, zeros._internal, 0, self._request, 0)
        except wgpu.GPUError as error:
            raise explain(error) from None
        handles = [commands._internal for commands in encoded]
        for commands in encoded:
            commands.submitted = True
        self._submission = lib.wgpuQueueSubmitForIndex(self._queue, len(handles), handles)

    def map(self, buffer: Any) -> _Ticket:
        ticket = _Ticket(self._submission)
        self._tickets = [ticket, *filterfalse(_settled, self._tickets)]
        self._request.callback = ffi.cast("WGPUBufferMapCallback", ticket.callback)
        mode = lib.WGPUMapMode_Read if buffer.usage == DOWNLOAD else lib.WGPUMapMode_Write
        try:
            checked.wgpuBufferMapAsync(buffer._internal, mode, 0, buffer.size, self._request[0])
        except wgpu.GPUError as error:
            raise explain(error) from None
        return ticket

    def wait(self, ticket: _Ticket) -> None:
        status, poll = ticket.status, lib.wgpuDevicePoll
        deadline = time.perf_counter() + self.spin
        while not status and time.perf_counter() < deadline:
            poll(self._device, False, NULL)
        if not status and ticket.submission:
            poll(self._device, True, [ticket.submission])
        while not status:
            poll(self._device, True, NULL)
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            # This names the cause if the device is lost.
            self.submit([])
            raise DeviceError("The GPU did not return a result.")

    @staticmethod
    def _mapped(buffer: Any, offset: int, size: int) -> Bytes:
        address = lib.wgpuBufferGetMappedRange(buffer._internal, offset, size + -size % 4)
        return np.frombuffer(ffi.buffer(address, size), np.uint8)

    def put(self, buffer: GPUBuffer, offset: int, data: Bytes) -> None:
        _copy(self._mapped(buffer, offset, data.size), data, buffer)

    def get(self, buffer: GPUBuffer, offset: int, out: Bytes) -> None:
        _copy(out, self._mapped(buffer, offset, out.size), buffer)

    def unmap(self, buffer: Any) -> None:
        try:
            checked.wgpuBufferUnmap(buffer._internal)
        except wgpu.GPUError as error:
            raise explain(error) from None
