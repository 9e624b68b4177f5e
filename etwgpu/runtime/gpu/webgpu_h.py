"""The part of the standard webgpu.h that compute needs, declared with ctypes."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

SUCCESS = 1
ERROR_OUT_OF_MEMORY = 3
CALLBACK_ALLOW_PROCESS_EVENTS = 2
CALLBACK_ALLOW_SPONTANEOUS = 3
MAP_READ = 1
MAP_WRITE = 2
STAGE_COMPUTE = 4
BINDING_UNIFORM = 2
BINDING_STORAGE = 3
BINDING_READ_ONLY_STORAGE = 4
QUERY_TIMESTAMP = 2
STYPE_SHADER_SOURCE_WGSL = 2
WHOLE_SIZE = 2**64 - 1
FEATURES = {"timestamp-query": 0x09, "shader-f16": 0x0B, "subgroup": 0x12}
ADAPTER_TYPES = {1: "DiscreteGPU", 2: "IntegratedGPU", 3: "CPU"}
BACKEND_TYPES = {2: "WebGPU", 3: "D3D11", 4: "D3D12", 5: "Metal", 6: "Vulkan", 7: "OpenGL", 8: "OpenGLES"}


def struct(name: str, /, **fields: Any) -> Any:
    """A C struct with these fields, in order."""
    return type(name, (Structure,), {"_fields_": list(fields.items())})


StringView = struct("StringView", data=c_void_p, length=c_size_t)
# The same layout, for text that we own.
Text = struct("Text", data=c_char_p, length=c_size_t)
Chain = struct("Chain", next=c_void_p, type=c_uint32)
Future = struct("Future", id=c_uint64)

MapCallback = CFUNCTYPE(None, c_uint32, StringView, c_void_p, c_void_p)
DeviceCallback = CFUNCTYPE(None, c_uint32, c_void_p, StringView, c_void_p, c_void_p)
# Both a lost device and an uncaptured error are told with the device, a code and a message.
ErrorCallback = CFUNCTYPE(None, c_void_p, c_uint32, StringView, c_void_p, c_void_p)


def _callback_info(name: str, callback: Any) -> Any:
    return struct(name, next=c_void_p, mode=c_uint32, callback=callback, userdata=c_void_p * 2)


MapCallbackInfo = _callback_info("MapCallbackInfo", MapCallback)
DeviceCallbackInfo = _callback_info("DeviceCallbackInfo", DeviceCallback)
LostCallbackInfo = _callback_info("LostCallbackInfo", ErrorCallback)
ErrorCallbackInfo = struct("ErrorCallbackInfo", next=c_void_p, callback=ErrorCallback, userdata=c_void_p * 2)

InstanceDescriptor = struct(
    "InstanceDescriptor", next=POINTER(Chain), feature_count=c_size_t, features=c_void_p, limits=c_void_p
)
AdapterInfo = struct(
    "AdapterInfo",
    next=c_void_p,
    vendor=StringView,
    architecture=StringView,
    device=StringView,
    description=StringView,
    backend_type=c_uint32,
    adapter_type=c_uint32,
    vendor_id=c_uint32,
    device_id=c_uint32,
    subgroup_min_size=c_uint32,
    subgroup_max_size=c_uint32,
)
LIMITS = {
    "max-texture-dimension-1d": c_uint32,
    "max-texture-dimension-2d": c_uint32,
    "max-texture-dimension-3d": c_uint32,
    "max-texture-array-layers": c_uint32,
    "max-bind-groups": c_uint32,
    "max-bind-groups-plus-vertex-buffers": c_uint32,
    "max-bindings-per-bind-group": c_uint32,
    "max-dynamic-uniform-buffers-per-pipeline-layout": c_uint32,
    "max-dynamic-storage-buffers-per-pipeline-layout": c_uint32,
    "max-sampled-textures-per-shader-stage": c_uint32,
    "max-samplers-per-shader-stage": c_uint32,
    "max-storage-buffers-per-shader-stage": c_uint32,
    "max-storage-textures-per-shader-stage": c_uint32,
    "max-uniform-buffers-per-shader-stage": c_uint32,
    "max-uniform-buffer-binding-size": c_uint64,
    "max-storage-buffer-binding-size": c_uint64,
    "min-uniform-buffer-offset-alignment": c_uint32,
    "min-storage-buffer-offset-alignment": c_uint32,
    "max-vertex-buffers": c_uint32,
    "max-buffer-size": c_uint64,
    "max-vertex-attributes": c_uint32,
    "max-vertex-buffer-array-stride": c_uint32,
    "max-inter-stage-shader-variables": c_uint32,
    "max-color-attachments": c_uint32,
    "max-color-attachment-bytes-per-sample": c_uint32,
    "max-compute-workgroup-storage-size": c_uint32,
    "max-compute-invocations-per-workgroup": c_uint32,
    "max-compute-workgroup-size-x": c_uint32,
    "max-compute-workgroup-size-y": c_uint32,
    "max-compute-workgroup-size-z": c_uint32,
    "max-compute-workgroups-per-dimension": c_uint32,
    "max-immediate-size": c_uint32,
}
Limits = struct("Limits", next=c_void_p, **LIMITS)
QueueDescriptor = struct("QueueDescriptor", next=c_void_p, label=Text)
DeviceDescriptor = struct(
    "DeviceDescriptor",
    next=POINTER(Chain),
    label=Text,
    feature_count=c_size_t,
    features=POINTER(c_uint32),
    limits=POINTER(Limits),
    queue=QueueDescriptor,
    lost=LostCallbackInfo,
    error=ErrorCallbackInfo,
)

BufferDescriptor = struct(
    "BufferDescriptor", next=c_void_p, label=Text, usage=c_uint64, size=c_uint64, mapped=c_uint32
)
ShaderSourceWGSL = struct("ShaderSourceWGSL", chain=Chain, code=Text)
ShaderModuleDescriptor = struct("ShaderModuleDescriptor", next=POINTER(ShaderSourceWGSL), label=Text)
BufferLayout = struct("BufferLayout", next=c_void_p, type=c_uint32, dynamic=c_uint32, min_size=c_uint64)
SamplerLayout = struct("SamplerLayout", next=c_void_p, type=c_uint32)
TextureLayout = struct("TextureLayout", next=c_void_p, options=c_uint32 * 3)
LayoutEntry = struct(
    "LayoutEntry",
    next=c_void_p,
    binding=c_uint32,
    visibility=c_uint64,
    array_size=c_uint32,
    buffer=BufferLayout,
    sampler=SamplerLayout,
    texture=TextureLayout,
    storage_texture=TextureLayout,
)
GroupLayoutDescriptor = struct(
    "GroupLayoutDescriptor", next=c_void_p, label=Text, count=c_size_t, entries=POINTER(LayoutEntry)
)
PipelineLayoutDescriptor = struct(
    "PipelineLayoutDescriptor",
    next=c_void_p,
    label=Text,
    count=c_size_t,
    groups=POINTER(c_void_p),
    immediate_size=c_uint32,
)
ComputeState = struct(
    "ComputeState", next=c_void_p, module=c_void_p, entry_point=Text, count=c_size_t, constants=c_void_p
)
PipelineDescriptor = struct(
    "PipelineDescriptor", next=c_void_p, label=Text, layout=c_void_p, compute=ComputeState
)
GroupEntry = struct(
    "GroupEntry",
    next=c_void_p,
    binding=c_uint32,
    buffer=c_void_p,
    offset=c_uint64,
    size=c_uint64,
    sampler=c_void_p,
    texture_view=c_void_p,
)
GroupDescriptor = struct(
    "GroupDescriptor", next=c_void_p, label=Text, layout=c_void_p, count=c_size_t, entries=POINTER(GroupEntry)
)
QuerySetDescriptor = struct("QuerySetDescriptor", next=c_void_p, label=Text, type=c_uint32, count=c_uint32)
TimestampWrites = struct("TimestampWrites", next=c_void_p, queries=c_void_p, begin=c_uint32, end=c_uint32)
PassDescriptor = struct("PassDescriptor", next=c_void_p, label=Text, timestamps=POINTER(TimestampWrites))

# Each function's result and arguments. With None for the arguments, ctypes checks and converts
# nothing, which halves a call's cost: the caller passes c_void_p, c_size_t, or an int for 32 bits.
Signature = tuple[Any, Sequence[Any] | None]
_RELEASED = (
    "BindGroup",
    "BindGroupLayout",
    "Buffer",
    "CommandBuffer",
    "CommandEncoder",
    "ComputePassEncoder",
    "ComputePipeline",
    "PipelineLayout",
    "QuerySet",
    "ShaderModule",
)
FUNCTIONS: Mapping[str, Signature] = {
    "wgpuCreateInstance": (c_void_p, [POINTER(InstanceDescriptor)]),
    "wgpuInstanceProcessEvents": (None, [c_void_p]),
    "wgpuAdapterGetInfo": (c_uint32, [c_void_p, POINTER(AdapterInfo)]),
    "wgpuAdapterInfoFreeMembers": (None, [AdapterInfo]),
    "wgpuAdapterGetLimits": (c_uint32, [c_void_p, POINTER(Limits)]),
    "wgpuAdapterHasFeature": (c_uint32, [c_void_p, c_uint32]),
    "wgpuAdapterRequestDevice": (Future, [c_void_p, POINTER(DeviceDescriptor), DeviceCallbackInfo]),
    "wgpuDeviceGetLimits": (c_uint32, [c_void_p, POINTER(Limits)]),
    "wgpuDeviceGetQueue": (c_void_p, [c_void_p]),
    "wgpuDeviceCreateBuffer": (c_void_p, [c_void_p, POINTER(BufferDescriptor)]),
    "wgpuDeviceCreateShaderModule": (c_void_p, [c_void_p, POINTER(ShaderModuleDescriptor)]),
    "wgpuDeviceCreateBindGroupLayout": (c_void_p, [c_void_p, POINTER(GroupLayoutDescriptor)]),
    "wgpuDeviceCreatePipelineLayout": (c_void_p, [c_void_p, POINTER(PipelineLayoutDescriptor)]),
    "wgpuDeviceCreateComputePipeline": (c_void_p, [c_void_p, POINTER(PipelineDescriptor)]),
    "wgpuDeviceCreateBindGroup": (c_void_p, [c_void_p, POINTER(GroupDescriptor)]),
    "wgpuDeviceCreateQuerySet": (c_void_p, [c_void_p, POINTER(QuerySetDescriptor)]),
    "wgpuDeviceCreateCommandEncoder": (c_void_p, [c_void_p, c_void_p]),
    "wgpuCommandEncoderCopyBufferToBuffer": (
        None,
        [c_void_p, c_void_p, c_uint64, c_void_p, c_uint64, c_uint64],
    ),
    "wgpuCommandEncoderClearBuffer": (None, [c_void_p, c_void_p, c_uint64, c_uint64]),
    "wgpuCommandEncoderResolveQuerySet": (None, [c_void_p, c_void_p, c_uint32, c_uint32, c_void_p, c_uint64]),
    "wgpuCommandEncoderBeginComputePass": (c_void_p, [c_void_p, POINTER(PassDescriptor)]),
    "wgpuCommandEncoderFinish": (c_void_p, [c_void_p, c_void_p]),
    "wgpuComputePassEncoderSetPipeline": (None, None),
    "wgpuComputePassEncoderSetBindGroup": (None, None),
    "wgpuComputePassEncoderDispatchWorkgroups": (None, None),
    "wgpuComputePassEncoderEnd": (None, [c_void_p]),
    "wgpuQueueSubmit": (None, [c_void_p, c_size_t, POINTER(c_void_p)]),
    "wgpuQueueWriteBuffer": (None, [c_void_p, c_void_p, c_uint64, c_void_p, c_size_t]),
    "wgpuBufferMapAsync": (Future, [c_void_p, c_uint64, c_size_t, c_size_t, MapCallbackInfo]),
    "wgpuBufferGetMappedRange": (c_void_p, [c_void_p, c_size_t, c_size_t]),
    "wgpuBufferGetConstMappedRange": (c_void_p, [c_void_p, c_size_t, c_size_t]),
    "wgpuBufferUnmap": (None, [c_void_p]),
    **{f"wgpu{kind}Release": (None, [c_void_p]) for kind in _RELEASED},
}


class Library(SimpleNamespace):
    """Has each declared C function as an attribute."""


def declare(find: Callable[[str], Any], functions: Mapping[str, Signature]) -> Library:
    """`find` gives the ctypes function of a name."""
    library = Library()
    for name, (result, arguments) in functions.items():
        function = find(name)
        function.restype = result
        function.argtypes = arguments
        setattr(library, name, function)
    return library


def text(string: str) -> Any:
    data = string.encode()
    return Text(data, len(data))


def read_text(view: Any) -> str:
    if not view.data:
        return ""
    # The largest length means that the text ends with a zero.
    length = -1 if view.length == WHOLE_SIZE else view.length
    return ctypes.string_at(view.data, length).decode(errors="replace")


def read_limits(get: Any, owner: int) -> dict[str, int]:
    get(owner, limits := Limits())
    return {name: getattr(limits, name) for name in LIMITS}
