"""A Driver over Dawn, which can use a GPU's matrix units."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_uint32, c_void_p, pointer

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import MatrixShape
from etwgpu.runtime.gpu import dawn_h, quiet
from etwgpu.runtime.gpu import webgpu_h as h
from etwgpu.runtime.gpu.c_driver import CAdapter, CDriver, MapRequest, Reference
from etwgpu.runtime.gpu.dawn_cache import ShaderCache
from etwgpu.runtime.gpu.driver import (
    LOST,
    Adapter,
    BindGroup,
    Binding,
    Commands,
    Driver,
    Encoded,
    GPUBuffer,
    Launch,
    Layout,
    Pipeline,
    Usage,
)

# Vulkan, Metal and D3D12.
_BACKENDS = (6, 5, 4)
# Subgroup matrices are experimental.
_INSTANCE_TOGGLES = ("allow_unsafe_apis",)
_ADAPTER_TOGGLES = ("vulkan_enable_f16_on_nvidia",)
# Kernels write their workgroup memory before they read it, and guard each divisor that may be zero.
TOGGLES_ON = ("disable_workgroup_init", "disable_polyfills_on_integer_div_and_mod")
# On a software driver a stray access would end the process, so there the bounds stay checked.
TOGGLES_ON_GPU = ("disable_robustness",)
TOGGLES_OFF = (
    "timestamp_quantization",
    # Dawn's checks of its own compiler lengthen a cold load.
    "enable_spirv_validation",
    "enable_tint_ir_validation_asserts",
    # `ShaderCache` has a checksum of its own.
    "blob_cache_hash_validation",
    # It would be compiled at every start.
    "use_placeholder_fragment_in_vertex_only_pipeline",
)
# Dawn translates commands during the submit, while the GPU waits. So a few dispatches go first, and
# each further batch is translated while the one before it runs.
FIRST_BATCH = 16
BATCH_GROWTH = 3
_SLEEP_NANOSECONDS = 50_000_000
_EMPTY_PASSES = 4


def adapters() -> list[Adapter]:
    """Raises a DeviceError with a clause that says why, if Dawn cannot start."""
    library = h.declare(dawn_h.exports(), {**h.FUNCTIONS, **dawn_h.FUNCTIONS})
    instance = _create_instance(library)
    # Dawn warns of each graphics driver that it cannot use, and of each limit that it lowers.
    with quiet.c_stderr():
        found = [raw for backend in _BACKENDS for raw in _enumerate(library, instance, backend)]
    return [_describe(library, instance, raw) for raw in found]


def _enumerate(library: h.Library, instance: int, backend: int) -> list[int]:
    toggles = dawn_h.toggles(_ADAPTER_TOGGLES)
    options = dawn_h.AdapterOptions(pointer(toggles.chain), backend=backend)
    found = (c_void_p * library.wgpu_dawn_enumerate_adapters(instance, options, None, 0))()
    library.wgpu_dawn_enumerate_adapters(instance, options, found, len(found))
    return [raw for raw in found if raw]


def _create_instance(library: h.Library) -> int:
    toggles = dawn_h.toggles(_INSTANCE_TOGGLES)
    features = (c_uint32 * 2)(dawn_h.INSTANCE_TIMED_WAIT, dawn_h.INSTANCE_MANY_DEVICES)
    descriptor = h.InstanceDescriptor(pointer(toggles.chain), len(features), ctypes.addressof(features))
    if not (instance := library.wgpuCreateInstance(descriptor)):
        raise DeviceError("Dawn refused to make an instance")
    return int(instance)


def _describe(library: h.Library, instance: int, raw: int) -> Adapter:
    adapter = _Adapter.describe(library, instance, raw, h.FEATURES)
    if "subgroup" in adapter.features and library.wgpuAdapterHasFeature(raw, dawn_h.FEATURE_MATRICES):
        shapes = _matrix_shapes(library, raw)
        if adapter.software:
            # Lavapipe lists its matrices at any width of its vectors, and crashes on them at all but one.
            shapes = [shape for shape in shapes if shape.lanes == shape.m]
        has_f16 = "shader-f16" in adapter.features
        adapter.matrices = tuple(shape for shape in shapes if has_f16 or shape.terms != "f16")
    return adapter


def _matrix_shapes(library: h.Library, adapter: int) -> list[MatrixShape]:
    found = dawn_h.MatrixConfigs(h.Chain(type=dawn_h.STYPE_MATRIX_CONFIGS))
    library.wgpuAdapterGetInfo(adapter, info := h.AdapterInfo(ctypes.addressof(found)))
    types = dawn_h.COMPONENT_TYPES
    shapes = [
        MatrixShape(types[c.terms], types[c.sums], c.m, c.n, c.k, info.subgroup_max_size)
        for c in found.configs[: found.count]
    ]
    library.wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers(found)
    library.wgpuAdapterInfoFreeMembers(info)
    return list(dict.fromkeys(shapes))


class _Adapter(CAdapter):
    driver = "dawn"

    def open(self, features: Sequence[str], limits: Mapping[str, int]) -> Driver:
        return Dawn(self, features, limits)


class Dawn(CDriver):
    """The pieces of an `Encoded` are command buffers."""

    name = f"Dawn, from wgpudawn {dawn_h.VERSION}, through its C API"

    def __init__(self, adapter: CAdapter, features: Sequence[str], limits: Mapping[str, int]) -> None:
        self._instance = c_void_p(adapter.instance)
        self._cffi = dawn_h.extension()
        self.submits_whole = adapter.info["backend_type"] != "Metal"
        self._cache = ShaderCache(f"{dawn_h.VERSION} {adapter.info} {features} {limits}")
        # Compiling threads and the garbage collector call Dawn while another thread has the device.
        codes = [*(adapter.codes[name] for name in features), dawn_h.FEATURE_THREAD_SAFETY]
        if adapter.matrices and "subgroup" in features:
            codes.append(dawn_h.FEATURE_MATRICES)
        # Other systems have other rules for such memory.
        self._can_share = sys.platform == "linux" and bool(
            adapter.library.wgpuAdapterHasFeature(adapter.raw, dawn_h.FEATURE_HOST_POINTER)
        )
        if self._can_share:
            codes.append(dawn_h.FEATURE_HOST_POINTER)
        # By address, the memory that the GPU may still write. A Ctrl-C cannot land in a builtin.
        self._shared: dict[int, mmap.mmap] = {}
        self._on_dispose = dawn_h.Callback(self._shared.pop)
        on = TOGGLES_ON if adapter.software else TOGGLES_ON + TOGGLES_ON_GPU
        toggles = dawn_h.toggles(on, TOGGLES_OFF, following=self._cache.descriptor)
        super().__init__(adapter, codes, limits, pointer(toggles.chain))

    def shared(self, nbytes: int) -> tuple[GPUBuffer, memoryview] | None:
        if not self._can_share:
            return None
        size = nbytes + -nbytes % mmap.PAGESIZE
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._shared[address] = memory
        host = dawn_h.HostPointer(h.Chain(type=dawn_h.STYPE_HOST_POINTER), address, self._on_dispose, address)
        descriptor = h.BufferDescriptor(ctypes.addressof(host), usage=Usage.SHARED, size=size)
        made = self.library.wgpuDeviceCreateBuffer(self.device, descriptor)
        buffer = GPUBuffer(self._own(made, self.library.wgpuBufferRelease), size, Usage.SHARED)
        return buffer, memoryview(memory)

    def pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        with self._cache.serving(shader):
            pipeline = super().pipeline(shader, layout)
            self._require_device()
        pipeline.raw.typed = self._cffi.ffi.cast("WGPUComputePipeline", pipeline.raw.value)
        return pipeline

    def group(self, layout: Layout, bindings: Sequence[Binding]) -> BindGroup:
        group = super().group(layout, bindings)
        group.raw.typed = self._cffi.ffi.cast("WGPUBindGroup", group.raw.value)
        return group

    def _dispatch(self, compute: c_void_p, launches: Sequence[Launch]) -> None:
        """Through the extension's compiled wrappers, this takes a third less time than through ctypes."""
        ffi, lib = self._cffi.ffi, self._cffi.lib
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        encoder = ffi.cast("WGPUComputePassEncoder", compute.value)
        no_offsets = ffi.NULL
        current = None
        for pipeline, group, x, y in launches:
            if pipeline is not current:
                set_pipeline(encoder, pipeline.raw.typed)
                current = pipeline
            set_group(encoder, 0, group.raw.typed, 0, no_offsets)
            dispatch(encoder, x, y, 1)

    def _early_cuts(self, launches: int) -> Iterator[int]:
        start = 0
        size = FIRST_BATCH
        while launches - start >= 2 * size:
            start += size
            yield start
            size *= BATCH_GROWTH

    def _encode(self, pieces: Sequence[Commands]) -> Encoded:
        return Encoded([self._finish(self._record(piece)) for piece in pieces])

    def _run(self, encoder: Reference) -> None:
        self._submit([Encoded([self._finish(encoder)])])

    def _finish(self, encoder: Reference) -> Reference:
        made = self.library.wgpuCommandEncoderFinish(encoder, None)
        return self._own(made, self.library.wgpuCommandBufferRelease)

    def seal(self, encoded: Encoded, preserved: Sequence[GPUBuffer]) -> None:
        pass

    def sweep(self) -> None:
        pass

    def _submit(self, encoded: Sequence[Encoded]) -> None:
        self._submit_finished([buffer.value for buffer in each.raw] for each in encoded)

    def finish(self) -> None:
        super().finish()
        # Dawn keeps freed heaps for reuse, and can give one back only after a further submit.
        if self.library.wgpu_dawn_reduce_memory_usage(self.device):
            self.drain()
            self.library.wgpu_dawn_reduce_memory_usage(self.device)

    def _note_loss(self, *arguments: object) -> None:
        self.failure = LOST

    def _require_device(self) -> None:
        """A lost device ignores every call, and reports no error."""
        if self.failure:
            raise DeviceError(self.failure)

    def _poll(self) -> None:
        self.library.wgpuInstanceProcessEvents(self._instance)

    def _sleep(self, request: MapRequest, waited: float) -> None:
        self.library.wgpuInstanceWaitAny(
            self._instance, 1, dawn_h.WaitInfo(request.future), _SLEEP_NANOSECONDS
        )
        self._poll()

    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Dawn resets each query just before it writes it, which is no part of a kernel's time."""
        empty = [(pipeline, group, 0, 0) for pipeline, group, _, _ in launches[:1]] * _EMPTY_PASSES
        seconds = super().time([*launches, *empty])
        overhead = min(seconds[len(launches) :], default=0.0)
        # Only a clock that says nothing may give zero.
        return [max(each - overhead, each / 100) for each in seconds[: len(launches)]]

    def _tick(self) -> float:
        return 1.0
