"""What Dawn adds to webgpu.h, declared with ctypes, and the way to its functions.

The library is a cffi extension in the wheel of wgpudawn, whose Python layer is not imported.
"""

import ctypes
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import webgpu_h as h

# Structs change between releases, so this is the one whose headers the declarations follow.
VERSION = "0.32.0.4"

INSTANCE_TIMED_WAIT = 1
INSTANCE_MANY_DEVICES = 3
FEATURE_THREAD_SAFETY = 0x00050004
FEATURE_HOST_POINTER = 0x0005000F
FEATURE_MATRICES = 0x00050034
STYPE_CACHE = 0x00050007
STYPE_TOGGLES = 0x0005000A
STYPE_HOST_POINTER = 0x00050012
STYPE_MATRIX_CONFIGS = 0x0005003B
COMPONENT_TYPES = {1: "f32", 2: "f16", 3: "u32", 4: "i32", 5: "u8", 6: "i8"}

# Both take the size and address of a key, and then those of a value.
LoadCallback = CFUNCTYPE(c_size_t, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)
StoreCallback = CFUNCTYPE(None, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)
Callback = CFUNCTYPE(None, c_void_p)

LoadCallbackInfo = h.struct("LoadCallbackInfo", next=c_void_p, callback=LoadCallback, userdata=c_void_p * 2)
StoreCallbackInfo = h.struct(
    "StoreCallbackInfo", next=c_void_p, callback=StoreCallback, userdata=c_void_p * 2
)
Toggles = h.struct(
    "Toggles",
    chain=h.Chain,
    on_count=c_size_t,
    on=POINTER(c_char_p),
    off_count=c_size_t,
    off=POINTER(c_char_p),
)
CacheDescriptor = h.struct(
    "CacheDescriptor", chain=h.Chain, isolation_key=h.Text, load=LoadCallbackInfo, store=StoreCallbackInfo
)
AdapterOptions = h.struct(
    "AdapterOptions",
    next=POINTER(h.Chain),
    feature_level=c_uint32,
    power=c_uint32,
    fallback=c_uint32,
    backend=c_uint32,
    surface=c_void_p,
)
MatrixConfig = h.struct(
    "MatrixConfig",
    terms=c_uint32,
    sums=c_uint32,
    m=c_uint32,
    n=c_uint32,
    k=c_uint32,
    subgroup_sizes=c_uint32 * 2,
)
MatrixConfigs = h.struct("MatrixConfigs", chain=h.Chain, count=c_size_t, configs=POINTER(MatrixConfig))
HostPointer = h.struct("HostPointer", chain=h.Chain, pointer=c_void_p, dispose=Callback, userdata=c_void_p)
WaitInfo = h.struct("WaitInfo", future=h.Future, completed=c_uint32)

FUNCTIONS: Mapping[str, h.Signature] = {
    "wgpu_dawn_enumerate_adapters": (
        c_size_t,
        [c_void_p, POINTER(AdapterOptions), POINTER(c_void_p), c_size_t],
    ),
    "wgpu_dawn_reduce_memory_usage": (c_int, [c_void_p]),
    "wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers": (None, [MatrixConfigs]),
    "wgpuInstanceWaitAny": (c_uint32, [c_void_p, c_size_t, POINTER(WaitInfo), c_uint64]),
}


def toggles(on: Sequence[str], off: Sequence[str] = (), following: Any = None) -> Any:
    """A link of a chain, before the link `following`, which the caller keeps alive."""

    def strings(names: Sequence[str]) -> Any:
        return (c_char_p * len(names))(*(name.encode() for name in names))

    chain = h.Chain(ctypes.addressof(following) if following else None, STYPE_TOGGLES)
    return Toggles(chain, len(on), strings(on), len(off), strings(off))


def installed() -> Path | None:
    """The folder of wgpudawn."""
    package = importlib.util.find_spec("wgpudawn")
    return Path(package.origin).parent if package and package.origin else None


@cache
def extension() -> ModuleType:
    """It has cffi's `ffi` and `lib`."""
    if (folder := installed()) is None:
        raise DeviceError("wgpudawn is not installed")
    if sys.maxsize < 2**32:
        raise DeviceError("this Python has 32 bits")
    try:
        found = re.search(r"\d+(\.\w+)+", (folder / "_static_version.py").read_text())
        if not found or found[0] != VERSION:
            raise DeviceError(
                f"wgpudawn is {found[0] if found else 'unnumbered'}, and etwgpu binds {VERSION}"
            )
        spec = importlib.machinery.PathFinder.find_spec("wgpudawn._lib._wgpu_dawn", [str(folder / "_lib")])
        if spec is None:
            raise DeviceError(f"{folder} has no library for this Python")
        return importlib.util.module_from_spec(spec)
    except (OSError, ImportError) as error:
        raise DeviceError(f"wgpudawn cannot be loaded: {error}") from None


def exports() -> Callable[[str], Any]:
    """Finds a function by its name. The extension exports no C symbol, so the address comes from cffi."""
    ffi, lib = extension().ffi, extension().lib

    def find(name: str) -> Any:
        return CFUNCTYPE(None)(int(ffi.cast("uintptr_t", ffi.addressof(lib, name))))

    return find
