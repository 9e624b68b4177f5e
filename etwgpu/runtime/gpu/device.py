"""Finds an adapter, and compiles shaders for it."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, NamedTuple

import wgpu

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu import native
from etwgpu.runtime.gpu.driver import explained

_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_FEATURES = ("shader-f16", "subgroup", "timestamp-query")
# wgpu does not report subgroup sizes. These are the smallest of NVIDIA, AMD and Intel, by PCI id.
_SUBGROUPS = {0x10DE: 32, 0x1002: 32, 0x8086: 8}
_DEFAULT_LIMITS: dict[str, int | None] = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 64 << 10,
    "min-uniform-buffer-offset-alignment": 256,
    "min-storage-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroups-per-dimension": 65535,
}
INSTALL_HINT = {
    "darwin": "Metal is part of macOS 10.13 and later; a virtual machine may need GPU access turned on.",
    "win32": "Install the graphics driver from your GPU's maker.",
}.get(
    sys.platform,
    "Install your GPU's Vulkan driver and the loader (libvulkan1), or a software driver: "
    "`apt install mesa-vulkan-drivers`, or `conda install -c conda-forge mesa-lavapipe`.",
)

_opening = threading.Lock()
_forked = False


class Pipeline(NamedTuple):
    handle: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


class Device:
    """An open adapter. All work on it happens inside `with device.use():`."""

    def __init__(self, adapter: wgpu.GPUAdapter, portable: bool) -> None:
        self.adapter = adapter
        self.name = name_of(adapter)
        software = adapter.info["adapter_type"] == "CPU"
        self.features = () if portable else tuple(f for f in _FEATURES if f in adapter.features)
        try:
            gpu = adapter.request_device_sync(
                required_features=self.features, required_limits=_DEFAULT_LIMITS if portable else None
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{self.name} could not be opened: {error}") from None
        limits = gpu.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1 << 30)
        self.target = Target(
            max_binding_bytes=1 << largest.bit_length() - 1,
            max_bindings=min(limits["max-storage-buffers-per-shader-stage"], 16),
            max_workgroup_bytes=min(limits["max-compute-workgroup-storage-size"], 48 << 10),
            f16="shader-f16" in self.features,
            packed_dot=not portable,
            subgroup=_SUBGROUPS.get(int(adapter.info["vendor_id"]), 4) if "subgroup" in self.features else 0,
            software=software,
        )
        self.driver = native.make_driver(gpu, software)
        # How many shaders were compiled so far.
        self.compiled = 0
        self._lock = threading.RLock()
        self._compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "etwgpu-compile")
        self._layouts = cache(self._layout)
        self._pipelines = lru_cache(1024)(self._start)

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def use(self) -> contextlib.AbstractContextManager[Any]:
        _refuse_after_fork()
        return self._lock

    def compile(self, shader: Shader, has_params: bool) -> Future[Pipeline]:
        """Compiles in another thread, unless an equal shader was asked for before."""
        with self.use():
            pipeline = self._pipelines(shader, has_params)
            if pipeline.done() and pipeline.exception():
                # Memory that was short then may be free now.
                self._pipelines.cache_clear()
                pipeline = self._pipelines(shader, has_params)
            return pipeline

    def _start(self, shader: Shader, has_params: bool) -> Future[Pipeline]:
        self.compiled += 1
        return self._compilers.submit(self._build, shader, *self._layouts(shader.writes, has_params))

    def _layout(
        self, writes: tuple[bool, ...], has_params: bool
    ) -> tuple[wgpu.GPUBindGroupLayout, wgpu.GPUPipelineLayout]:
        kinds = ["storage" if write else "read-only-storage" for write in writes] + ["uniform"] * has_params
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(kinds)
        ]
        with explained():
            group = self.driver.gpu.create_bind_group_layout(entries=entries)
            return group, self.driver.gpu.create_pipeline_layout(bind_group_layouts=[group])

    def _build(
        self, shader: Shader, group: wgpu.GPUBindGroupLayout, layout: wgpu.GPUPipelineLayout
    ) -> Pipeline:
        with explained():
            stage = {"module": self.driver.module(shader.source, shader.trusted), "entry_point": "main"}
            return Pipeline(self.driver.gpu.create_compute_pipeline(layout=layout, compute=stage), group)


def name_of(adapter: wgpu.GPUAdapter) -> str:
    return f"{adapter.info['device']} ({adapter.info['backend_type']})"


@cache
def adapters() -> tuple[wgpu.GPUAdapter, ...]:
    """The usable adapters, best first. OpenGL is none: it gets too many compute shaders wrong."""
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    _refuse_after_fork()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_mark_forked)
    # Starting OpenGL takes most of a second. This fails if another library has set wgpu up already.
    with contextlib.suppress(RuntimeError, KeyError):
        set_instance_extras(backends=["Primary"], flags=["Empty"])
    with _quiet_mesa():
        found = [a for a in wgpu.gpu.enumerate_adapters_sync() if "GL" not in a.info["backend_type"]]
    return tuple(sorted(found, key=lambda adapter: _PREFERENCE.get(adapter.info["adapter_type"], 2)))


def get_device(selector: int | str | None = None) -> Device:
    """The adapter with this index in `adapters()`, or this text in its name; by default the best."""
    _refuse_after_fork()
    wanted = os.environ.get("ETWGPU_DEVICE", "") if selector is None else str(selector)
    with _opening:
        names = [name_of(adapter) for adapter in adapters()]
        if not names:
            raise DeviceError(f"No WebGPU adapter was found. {INSTALL_HINT}")
        matches = [i for i in range(len(names)) if str(i) == wanted]
        # One or two digits are an index, and "4090" is a name.
        if not (wanted.lstrip("-").isdigit() and len(wanted) < 3):
            matches += [i for i, name in enumerate(names) if wanted.lower() in name.lower()]
        if not matches:
            listed = "; ".join(f"{i}: {name}" for i, name in enumerate(names))
            raise DeviceError(f"No adapter matches {wanted!r}. Pass an index or part of a name: {listed}.")
        device = _open(matches[0], os.environ.get("ETWGPU_PORTABLE") == "1")
        if device.target.software and not wanted:
            _say_software(device.name)
        return device


@cache
def _open(position: int, portable: bool) -> Device:
    return Device(adapters()[position], portable)


@cache
def _say_software(name: str) -> None:
    logging.getLogger("etwgpu").warning(f"No GPU was found, so etwgpu runs slowly on the CPU, with {name}.")


@contextlib.contextmanager
def _quiet_mesa() -> Iterator[None]:
    """Mesa prints errors about Wayland where this variable is missing."""
    missing = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if missing:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        yield
    finally:
        if missing:
            del os.environ["XDG_RUNTIME_DIR"]


def _mark_forked() -> None:
    global _forked
    _forked = True
    native.abandon()


def _refuse_after_fork() -> None:
    if _forked:
        raise DeviceError(
            "The GPU cannot be used in a process forked from one that had opened it. "
            "Start workers with multiprocessing's 'spawn' method, or fork before the first load."
        )
