"""Compares our declarations with the header that a library was built from."""

import ctypes

from etwgpu.runtime.gpu import webgpu_h

# Where the header's name of a struct is not ours.
NAMES = {
    "Text": "StringView",
    "Chain": "ChainedStruct",
    "MapCallbackInfo": "BufferMapCallbackInfo",
    "DeviceCallbackInfo": "RequestDeviceCallbackInfo",
    "LostCallbackInfo": "DeviceLostCallbackInfo",
    "ErrorCallbackInfo": "UncapturedErrorCallbackInfo",
    "BufferLayout": "BufferBindingLayout",
    "SamplerLayout": "SamplerBindingLayout",
    "TextureLayout": "TextureBindingLayout",
    "LayoutEntry": "BindGroupLayoutEntry",
    "GroupLayoutDescriptor": "BindGroupLayoutDescriptor",
    "PipelineDescriptor": "ComputePipelineDescriptor",
    "GroupEntry": "BindGroupEntry",
    "GroupDescriptor": "BindGroupDescriptor",
    "TimestampWrites": "PassTimestampWrites",
    "PassDescriptor": "ComputePassDescriptor",
    "Toggles": "DawnTogglesDescriptor",
    "AdapterOptions": "RequestAdapterOptions",
    "MatrixConfig": "SubgroupMatrixConfig",
    "MatrixConfigs": "AdapterPropertiesSubgroupMatrixConfigs",
    "HostPointer": "BufferHostMappedPointer",
    "WaitInfo": "FutureWaitInfo",
}
# wgpudawn's header leaves these out. The test of the shader cache depends on them.
ABSENT = ("CacheDescriptor", "LoadCallbackInfo", "StoreCallbackInfo")


def check_structs(ffi, extensions):
    """Those of webgpu.h, and those in the module `extensions`."""
    declared = [*vars(webgpu_h).values(), *vars(extensions).values()]
    structs = [
        kind for kind in declared if type(kind) is type(ctypes.Structure) and hasattr(kind, "_fields_")
    ]
    assert len(structs) > 25
    for ours in (kind for kind in structs if kind.__name__ not in ABSENT):
        theirs = ffi.typeof("WGPU" + NAMES.get(ours.__name__, ours.__name__))
        offsets = {getattr(ours, name).offset for name, _ in ours._fields_}
        assert ctypes.sizeof(ours) == ffi.sizeof(theirs), ours
        if ours.__name__ != "InstanceExtras":
            assert offsets <= {field.offset for _, field in theirs.fields}, ours
    limits = [name.lower() for name, _ in ffi.typeof("WGPULimits").fields[1:]]
    assert limits == [name.replace("-", "") for name in webgpu_h.LIMITS]
