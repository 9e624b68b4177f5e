"""Opens an adapter, and compiles shaders for it."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial

from etwgpu.errors import DeviceError, Error
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu import discovery, forks, survey
from etwgpu.runtime.gpu.discovery import adapters as adapters
from etwgpu.runtime.gpu.driver import FEATURES, Adapter, Layout, Pipeline

_DEFAULT_LIMITS = {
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


class Device:
    """An open adapter. All work on it happens inside `with device.use():`."""

    def __init__(self, adapter: Adapter, portable: bool) -> None:
        self.adapter = adapter
        self.name = adapter.name
        self.info = adapter.info
        self.features = () if portable else tuple(name for name in FEATURES if name in adapter.features)
        self.driver = adapter.open(self.features, _DEFAULT_LIMITS if portable else {})
        # How many shaders were compiled so far.
        self.compiled = 0
        self._lock = threading.RLock()
        self._compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "etwgpu-compile")
        self._layouts = cache(self.driver.layout)
        self._pipelines = lru_cache(1024)(self._start)
        forks.in_child(self.driver.abandon)
        atexit.register(self._leave)
        found = survey.Survey()
        if not portable:
            compile_shader = partial(self._compile_now, has_params=False)
            found = survey.survey(adapter, self.driver, self.features, compile_shader)
        self.speed = found.speed
        # The fast routes that failed their self-test.
        self.turned_off = found.turned_off
        self.target = self._target(found, portable)

    def _target(self, found: survey.Survey, portable: bool) -> Target:
        limits = self.driver.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1 << 30)
        matrices = (
            shape for shape in self.adapter.matrices if survey.route_of(shape) not in found.turned_off
        )
        target = Target(
            max_binding_bytes=1 << largest.bit_length() - 1,
            max_bindings=min(limits["max-storage-buffers-per-shader-stage"], 16),
            max_workgroup_bytes=min(limits["max-compute-workgroup-storage-size"], 48 << 10),
            f16="shader-f16" in self.features and survey.F16 not in found.turned_off,
            packed_dot=not portable and survey.PACKED_DOTS not in found.turned_off,
            subgroup=found.subgroup,
            software=self.adapter.software,
            dawn=self.adapter.driver == "dawn",
            matrices=() if portable else tuple(matrices),
            max_threads=min(
                limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
            ),
        )
        cores, flops_per_second, bytes_per_second = found.speed
        return target.measured(cores, flops_per_second / bytes_per_second) if cores else target

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def __reduce__(self) -> tuple[Callable[[int], "Device"], tuple[int]]:
        driver = self.adapter.driver
        return partial(get_device, driver=driver), (adapters(driver).index(self.adapter),)

    def use(self) -> "threading.RLock":
        forks.refuse_in_child()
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
        return self._compile_now(shader, has_params)

    def _compile_now(self, shader: Shader, has_params: bool) -> Future[Pipeline]:
        return self._compilers.submit(self._pipeline, shader, self._layouts(shader.writes, has_params))

    def _pipeline(self, shader: Shader, layout: Layout) -> Pipeline:
        try:
            return self.driver.pipeline(shader, layout)
        except DeviceError as error:
            if shader.user_op:
                raise Error(f"The WGSL of {shader.user_op} does not compile. {error}") from None
            raise

    def _leave(self) -> None:
        """Lets the work in flight end. The system then frees everything, in an order that is safe."""
        with contextlib.suppress(DeviceError):
            if self.use().acquire(timeout=1):
                try:
                    self.driver.drain()
                finally:
                    self._lock.release()
        self.driver.abandon()


_opened: dict[tuple[Adapter, bool], Device] = {}
# For an adapter that Dawn could not open: the same on wgpu.
_stand_ins: dict[Adapter, Adapter] = {}


def name_of(adapter: Adapter) -> str:
    return adapter.name


def get_device(selector: Device | int | str | None = None, *, driver: str | None = None) -> Device:
    """The adapter with this index in `adapters(driver)`, or this text in its name; by default the best."""
    forks.refuse_in_child()
    if isinstance(selector, Device):
        return selector
    wanted = os.environ.get("ETWGPU_DEVICE", "") if selector is None else str(selector)
    with discovery.starting:
        adapter = None if driver else _match(wanted, discovery.first_adapters())
        adapter = adapter or _select(wanted, adapters(driver))
        if adapter.driver == "dawn" and not discovery.wanted_driver(driver):
            device = _open_on_either_driver(adapter)
        else:
            device = _open(adapter, discovery.portable())
        if device.target.software and not wanted:
            _say_software(device.name)
        return device


def _match(wanted: str, found: Sequence[Adapter]) -> Adapter | None:
    matches = [adapter for i, adapter in enumerate(found) if str(i) == wanted]
    # One or two digits are an index, and "4090" is a name.
    if not (wanted.lstrip("-").isdigit() and len(wanted) < 3):
        matches += [adapter for adapter in found if wanted.lower() in adapter.name.lower()]
    return matches[0] if matches else None


def _select(wanted: str, found: Sequence[Adapter]) -> Adapter:
    if not found:
        raise DeviceError(f"No WebGPU adapter was found. {INSTALL_HINT}")
    if adapter := _match(wanted, found):
        return adapter
    listed = "; ".join(f"{i}: {adapter.name}" for i, adapter in enumerate(found))
    raise DeviceError(f"No adapter matches {wanted!r}. Pass an index or part of a name: {listed}.")


def _open_on_either_driver(adapter: Adapter) -> Device:
    """Opens an adapter of Dawn, or if that fails, the same GPU on wgpu."""
    if adapter in _stand_ins:
        return _open(_stand_ins[adapter], False)
    try:
        return _open(adapter, False)
    except DeviceError as error:
        position = discovery.twins(adapter, adapters("dawn")).index(adapter)
        on_wgpu = discovery.twins(adapter, adapters("wgpu"))
        if position >= len(on_wgpu):
            raise
        logging.getLogger("etwgpu").warning(f"etwgpu runs on wgpu, without matrix units. On Dawn, {error}")
        _stand_ins[adapter] = on_wgpu[position]
        return _open(on_wgpu[position], False)


@contextlib.contextmanager
def opening(selector: Device | int | str | None) -> Iterator[None]:
    """Opens that device in another thread meanwhile. If it fails, `get_device` will say why."""

    def attempt() -> None:
        with contextlib.suppress(DeviceError):
            get_device(selector)

    thread = threading.Thread(target=attempt, name="etwgpu-open")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _open(adapter: Adapter, portable: bool) -> Device:
    """The same device each time, until that is lost."""
    device = _opened.get((adapter, portable))
    if device is None or device.driver.failure:
        device = _opened[adapter, portable] = Device(adapter, portable)
    return device


@cache
def _say_software(name: str) -> None:
    logging.getLogger("etwgpu").warning(f"No GPU was found, so etwgpu runs slowly on the CPU, with {name}.")
