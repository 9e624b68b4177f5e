"""Registers etwgpu as a backend of ExecuTorch's own runtime, so that a file can mix it with others."""

import atexit
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu.cache import cache_dir
from etwgpu.errors import Error, FormatError, InputError
from etwgpu.runtime.gpu.device import Device, get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.serialization import blob, checks

__all__ = ["register"]

_SOURCE = Path(__file__).with_name("backend.cpp")
_TAKE = CFUNCTYPE(None, c_void_p, c_size_t)


def register(device: int | str | None = None) -> None:
    """Makes `executorch.runtime` run our delegates on `device`, in the methods that it loads from now on.

    The first call compiles a small library with `$CXX` (by default `c++`), and caches it.
    """
    chosen = get_device(device)
    _bridge().device = chosen


class _Bridge:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.device: Device
        self.delegates: dict[int, GraphRunner] = {}
        self.handles = itertools.count(1)
        library.etwgpu_register.restype = library.etwgpu_set.restype = c_bool
        self.callbacks = (
            CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_void_p)(_logged(self.load)),
            CFUNCTYPE(c_bool, c_void_p, POINTER(c_void_p), c_size_t)(_logged(self.call)),
            CFUNCTYPE(None, c_void_p)(self.close),
        )
        if not library.etwgpu_register():
            raise Error(f"ExecuTorch refused the backend {blob.BACKEND_ID}; it may have one by that name.")
        library.etwgpu_connect(*self.callbacks)
        # A method that outlives the interpreter must not call into it.
        atexit.register(library.etwgpu_connect, None, None, None)

    def load(self, address: int, size: int, named: int | None) -> int:
        def data(key: str) -> memoryview:
            found: list[bytes] = []
            take = _TAKE(lambda start, length: found.append(_memory(start, length).tobytes()))
            self.library.etwgpu_data(c_void_p(named), key.encode(), take)
            if not found:
                raise FormatError("The file lacks some weights. If they are in a .ptd, pass it as data_path.")
            return memoryview(found[0])

        executable = GraphRunner(
            blob.read(ctypes.string_at(address, size)).graph, WeightStore(self.device, data)
        )
        executable.prepare()
        self.delegates[handle := next(self.handles)] = executable
        return handle

    def call(self, handle: int, args: Any, count: int) -> bool:
        executable = self.delegates[handle]
        slots = [c_void_p(arg) for arg in args[:count]]
        inputs, outputs = len(executable.graph.inputs), len(executable.graph.outputs)
        results: list[Any] = executable.run([self.get(slot) for slot in slots[:inputs]])
        for slot, result in zip(slots[count - outputs :], results, strict=True):
            rank, sizes = (result.ndim, result.shape) if isinstance(result, np.ndarray) else (-1, [result])
            if not self.library.etwgpu_set(slot, (c_int64 * len(sizes))(*sizes), rank):
                raise InputError(
                    f"A result of shape {list(sizes)} outgrew ExecuTorch's plan. Give each Dim a max."
                )
            if rank >= 0:
                np.copyto(self.get(slot), result, "no")
        return True

    def close(self, handle: int) -> None:
        if executable := self.delegates.pop(handle, None):
            executable.close()
            executable.store.close()

    def get(self, slot: c_void_p) -> Any:
        """An integer, or a tensor's own memory as an array."""
        code = c_int()
        layout = (c_int64 * (2 * checks.MAX_RANK))()
        address = c_void_p()
        rank = self.library.etwgpu_get(slot, byref(code), layout, byref(address))
        if rank < 0:
            return layout[0] if rank == -1 else None
        dtype = checks.dtype(code.value).numpy
        shape = layout[0 : 2 * rank : 2]
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [stride * dtype.itemsize for stride in layout[1 : 2 * rank : 2]]
        memory = _memory(address.value, int(np.prod(shape)) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory, strides=strides)


def _memory(address: int | None, size: int) -> memoryview:
    if not address:
        raise Error("ExecuTorch passed a tensor without memory.")
    return memoryview((ctypes.c_char * size).from_address(address))


def _logged(function: Callable[..., int]) -> Callable[..., int]:
    """An exception cannot pass through C++, so ExecuTorch gets a failure and the log gets the cause."""

    def call(*args: Any) -> int:
        try:
            return function(*args)
        except BaseException as error:
            logging.getLogger("etwgpu").error("%s", error, exc_info=not isinstance(error, Error))
            return 0

    return call


@functools.cache
def _bridge() -> _Bridge:
    try:
        root = Path(importlib.import_module("executorch.runtime").__path__[0]).parent
    except ImportError as error:
        raise Error("The bridge needs executorch. Install it with: pip install executorch") from error
    identity = f"{root} {importlib.metadata.version('executorch')}".encode() + _SOURCE.read_bytes()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = (cache_dir() or Path(scratch)) / f"bridge-{hashlib.sha256(identity).hexdigest()[:16]}.so"
        try:
            if not path.exists():
                _compile(root, path)
            return _Bridge(ctypes.CDLL(str(path)))
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", None) or error
            raise Error(
                f"The bridge could not be built; it needs a C++17 compiler in $CXX: {detail}"
            ) from error


def _compile(root: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    headers = [root / "include", root / "include/executorch/runtime/core/portable_type/c10"]
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++17", "-O1", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
        *(f"-I{folder}" for folder in headers),
        *(str(_SOURCE), "-o", str(partial)),
        *(f"-L{root / 'lib'}", "-lexecutorch", f"-Wl,-rpath,{root / 'lib'}"),
    ]
    subprocess.run(command, check=True, capture_output=True, text=True)
    partial.replace(path)
