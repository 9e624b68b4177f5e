"""What is wgpu-native's own: where its library is, its extensions in wgpu.h, and its one leak.

The library comes in the wheel of wgpu-py, whose Python layer is not imported.
"""

import contextlib
import ctypes
import importlib.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_float, c_size_t, c_uint32, c_uint64, c_void_p, pointer
from functools import cache
from itertools import starmap
from typing import Any

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import webgpu_h as h
from etwgpu.runtime.gpu.c_driver import CAdapter, CDriver, MapRequest, Reference
from etwgpu.runtime.gpu.driver import Adapter, Commands, Driver, Encoded, GPUBuffer

# Structs change between releases, so this is the one whose headers the declarations follow.
VERSION = "29.0.1.1"

_FEATURES = {**h.FEATURES, "subgroup": 0x00030021}
_STYPE_INSTANCE_EXTRAS = 0x00030004
# Vulkan, Metal and D3D12. Starting OpenGL takes most of a second.
_BACKENDS = 0b1101
_NO_RUNTIME_CHECKS = 0
# The library's own wait cannot be interrupted, and on Metal never ends if the system killed the work.
# So a wait polls, with pauses of this share of its time so far.
_PAUSE_SHARE = 0.005
_LONGEST_PAUSE_SECONDS = 0.02
_InstanceExtras = h.struct(
    "InstanceExtras",
    chain=h.Chain,
    backends=c_uint64,
    flags=c_uint64,
    dx12_compiler=c_uint32,
    gles_version=c_uint32,
    gl_fences=c_uint32,
    dxc_path=h.Text,
    dxc_shader_model=c_uint32,
    dx12_presentation=c_uint32,
    budgets=c_void_p * 2,
    display_type=c_uint32,
    display=c_void_p * 2,
)
_FUNCTIONS: Mapping[str, h.Signature] = {
    "wgpuInstanceEnumerateAdapters": (c_size_t, [c_void_p, c_void_p, POINTER(c_void_p)]),
    "wgpuDeviceCreateShaderModuleTrusted": (
        c_void_p,
        [c_void_p, POINTER(h.ShaderModuleDescriptor), c_uint64],
    ),
    "wgpuQueueGetTimestampPeriod": (c_float, [c_void_p]),
    "wgpuDevicePoll": (c_uint32, None),
}


def _path() -> str:
    if chosen := os.environ.get("WGPU_LIB_PATH", "").strip():
        return chosen
    package = importlib.util.find_spec("wgpu")
    folder = os.path.dirname(package.origin or "") if package else "wgpu"
    names = {"win32": "wgpu_native-release.dll", "darwin": "libwgpu_native-release.dylib"}
    return os.path.join(folder, "resources", names.get(sys.platform, "libwgpu_native-release.so"))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_path())


def refusal() -> str | None:
    """Why this driver cannot be used, if it cannot."""
    if sys.maxsize < 2**32:
        return "this Python has 32 bits"
    try:
        number = _library().wgpuGetVersion()
    except (OSError, AttributeError):
        return f"{_path()} is not a wgpu-native library"
    version = ".".join(str(number >> shift & 0xFF) for shift in (24, 16, 8, 0))
    return None if version == VERSION else f"wgpu-native is {version}, and etwgpu binds {VERSION}"


def adapters() -> list[Adapter]:
    library = h.declare(_library().__getitem__, {**h.FUNCTIONS, **_FUNCTIONS})
    extras = _InstanceExtras(h.Chain(type=_STYPE_INSTANCE_EXTRAS), _BACKENDS)
    instance = library.wgpuCreateInstance(h.InstanceDescriptor(pointer(extras.chain)))
    found = (c_void_p * library.wgpuInstanceEnumerateAdapters(instance, None, None))()
    if found:
        library.wgpuInstanceEnumerateAdapters(instance, None, found)
    return [_Adapter.describe(library, instance, raw, _FEATURES) for raw in found if raw]


class _Adapter(CAdapter):
    driver = "wgpu"

    def open(self, features: Sequence[str], limits: Mapping[str, int]) -> Driver:
        return WgpuNative(self, features, limits)


class Recording(Encoded):
    """The pieces are encoders, and `finished` has the command buffers of those that are finished."""

    def __init__(self, raw: Sequence[Reference], pieces: Sequence[Commands]) -> None:
        self.raw = raw
        self.pieces = pieces
        self.finished: list[int] = []

    def twin(self) -> "Recording":
        """Another object with the same parts."""
        twin = Recording(self.raw, self.pieces)
        vars(twin).update(vars(self))
        return twin


class WgpuNative(CDriver):
    """This library frees a command buffer only when it is submitted; one that is dropped keeps all its
    buffers for ever. So commands stay in their encoder until the submit, and `sweep` runs the sealed
    ones that nobody wanted.
    """

    name = f"wgpu-native {VERSION}, through its C API"

    def __init__(self, adapter: CAdapter, features: Sequence[str], limits: Mapping[str, int]) -> None:
        # A copy of each sealed recording, and what it must not change. A finalizer could not rescue
        # the original: by then the collector may have released its buffers.
        self._sealed: dict[weakref.ref[Recording], tuple[Recording, Sequence[GPUBuffer]]] = {}
        self._unwanted: list[weakref.ref[Recording]] = []
        # Those for whose copies there was no room.
        self._postponed: list[weakref.ref[Recording]] = []
        super().__init__(adapter, [adapter.codes[name] for name in features], limits)

    def _encode(self, pieces: Sequence[Commands]) -> Recording:
        return Recording([self._record(piece) for piece in pieces], pieces)

    def _run(self, encoder: Reference) -> None:
        self._submit([Recording([encoder], [])])

    def seal(self, encoded: Any, preserved: Sequence[GPUBuffer]) -> None:
        try:
            self._finish(encoded)
        except DeviceError:
            self._release(encoded)
            raise
        self._sealed[weakref.ref(encoded, self._unwanted.append)] = encoded.twin(), preserved

    def _finish(self, recording: Recording) -> None:
        for encoder in recording.raw[len(recording.finished) :]:
            _call_into(recording.finished, self.library.wgpuCommandEncoderFinish, encoder, None)
        self._check()

    def _release(self, recording: Recording) -> None:
        while recording.finished:
            self.library.wgpuCommandBufferRelease(recording.finished.pop())

    def _submit(self, encoded: Sequence[Any]) -> None:
        # A second submit would abort the process, so from here on they are not swept, come what may.
        for recording in encoded:
            self._sealed.pop(weakref.ref(recording), None)
        before = self.submission
        try:
            self._finish_and_submit(encoded)
        except KeyboardInterrupt:
            # Commands that are finished can be freed only by running them.
            if self.submission == before and any(recording.finished for recording in encoded):
                self._finish_and_submit(encoded)
            raise
        finally:
            for recording in encoded:
                self._release(recording)

    def _finish_and_submit(self, recordings: Sequence[Recording]) -> None:
        for recording in recordings:
            self._finish(recording)
        self._submit_finished([recording.finished for recording in recordings])

    def _require_device(self) -> None:
        """A submit to a lost device aborts the process, where a write of nothing raises."""
        self.library.wgpuQueueWriteBuffer(self.queue, self.zeros.raw, 0, b"", 0)
        self._check()

    def sweep(self) -> None:
        while self._unwanted:
            key = self._unwanted[-1]
            recording, preserved = self._sealed[key]
            try:
                copies = [(buffer, self.buffer(buffer.size)) for buffer in preserved]
            except DeviceError:
                self._postponed.append(self._unwanted.pop())
                continue
            save = self.encode(Commands([(buffer, 0, spare, 0, spare.size) for buffer, spare in copies]))
            restore = self.encode(Commands([(spare, 0, buffer, 0, spare.size) for buffer, spare in copies]))
            for buffer in _mapped(recording):
                # Submitting a mapped buffer aborts the process. Unmapping one twice only fails.
                with contextlib.suppress(DeviceError):
                    self.unmap(buffer)
            del self._sealed[self._unwanted.pop()]
            self.submit([save, recording, restore])

    def finish(self) -> None:
        while self._postponed:
            self._unwanted.append(self._postponed.pop())
        super().finish()

    def _module(self, descriptor: Any, trusted: bool) -> int:
        if not trusted:
            return super()._module(descriptor, trusted)
        return int(
            self.library.wgpuDeviceCreateShaderModuleTrusted(self.device, descriptor, _NO_RUNTIME_CHECKS)
        )

    def _poll(self) -> None:
        self.library.wgpuDevicePoll(self.device, 0, None)

    def _sleep(self, request: MapRequest, waited: float) -> None:
        time.sleep(min(waited * _PAUSE_SHARE, _LONGEST_PAUSE_SECONDS))
        self._poll()

    def _tick(self) -> float:
        return float(self.library.wgpuQueueGetTimestampPeriod(self.queue))


def _call_into(results: list[int], function: Callable[..., int], *arguments: object) -> None:
    """Appends what a C function returns. No bytecode runs in between, so no Ctrl-C can lose it."""
    results.extend(starmap(function, [arguments]))


def _mapped(recording: Recording) -> set[GPUBuffer]:
    copies = [each for piece in recording.pieces for each in (*piece.before, *piece.after)]
    buffers = {buffer for source, _, target, _, _ in copies for buffer in (source, target)}
    return {buffer for buffer in buffers if buffer.mapping and buffer.mapping.active}
