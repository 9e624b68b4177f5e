"""Lists the adapters, each with the driver that suits it."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import dawn, forks, quiet, wgpu_native
from etwgpu.runtime.gpu.driver import Adapter

NVIDIA = 0x10DE
DRIVERS = ("wgpu", "dawn")
_DAWN_HINT = 'Run this in a clone of etwgpu: pip install ".[dawn]"'
_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}

# Held while a driver starts or a device opens.
starting = threading.RLock()


class DawnStart(NamedTuple):
    adapters: tuple[Adapter, ...]
    # Why there are none, as the end of a sentence, and then the way out.
    failure: str | None


def wanted_driver(driver: str | None = None) -> str | None:
    """That driver, or else the one in `ETWGPU_DRIVER`. None leaves the choice to etwgpu."""
    wanted = driver or os.environ.get("ETWGPU_DRIVER") or None
    if wanted is not None and wanted not in DRIVERS:
        source = "The driver" if driver else "ETWGPU_DRIVER"
        raise DeviceError(f"{source} is {wanted!r}. Choose 'wgpu' or 'dawn', or leave it unset.")
    return wanted


def portable() -> bool:
    """Whether devices get only the limits and features that all WebGPU devices have."""
    return os.environ.get("ETWGPU_PORTABLE") == "1"


def why_slow() -> str | None:
    """Why wgpu is reached through wgpu-py's public API, if it is."""
    return "ETWGPU_PUBLIC_API is 1" if _public_api() else wgpu_native.refusal()


def why_wgpu_only() -> str | None:
    """The setting that keeps Dawn from being chosen, if one does."""
    if wanted_driver() == "wgpu":
        return "ETWGPU_DRIVER is wgpu"
    if _public_api():
        return "ETWGPU_PUBLIC_API is 1"
    return "ETWGPU_PORTABLE is 1" if portable() else None


def adapters(driver: str | None = None) -> tuple[Adapter, ...]:
    """The usable adapters, best first. Unless a driver is named, those with matrix units are Dawn's."""
    forks.refuse_in_child()
    driver = wanted_driver(driver)
    with starting:
        if driver == "dawn":
            found, failure = start_dawn()
            if failure:
                raise DeviceError(f"Dawn was asked for in place of wgpu, but {failure}")
            return found
        on_wgpu = _start_wgpu(public_api=why_slow() is not None)
        if driver == "wgpu" or why_wgpu_only():
            return on_wgpu
        first = first_adapters()
        on_dawn = [adapter for adapter in start_dawn().adapters if adapter.matrices]
        others = [adapter for adapter in on_wgpu if not twins(adapter, on_dawn)]
        return first + _ranked(adapter for adapter in on_dawn + others if adapter not in first)


def first_adapters() -> tuple[Adapter, ...]:
    """The start of `adapters()` that is known without wgpu, which takes as long to start as Dawn."""
    if wanted_driver() or why_wgpu_only():
        return ()
    gpus = [adapter for adapter in start_dawn().adapters if not adapter.software]
    return tuple(adapter for adapter in gpus if adapter.matrices and _rank(adapter) == _rank(gpus[0]))


def twins(adapter: Adapter, others: Iterable[Adapter]) -> list[Adapter]:
    """Those that are the same kind of GPU behind the same graphics API."""
    return [other for other in others if other.name == adapter.name]


@cache
def start_dawn() -> DawnStart:
    try:
        found = _start(dawn.adapters)
    except DeviceError as error:
        return DawnStart((), f"{error}. {_DAWN_HINT}")
    return DawnStart(found, None if found else "it finds no adapter. Update the graphics driver.")


@cache
def _start_wgpu(public_api: bool) -> tuple[Adapter, ...]:
    if not public_api:
        return _start(wgpu_native.adapters)
    from etwgpu.runtime.gpu import wgpu_py

    return _start(wgpu_py.adapters)


def _start(enumerate_adapters: Callable[[], list[Adapter]]) -> tuple[Adapter, ...]:
    forks.watch()
    with quiet.mesa():
        found = enumerate_adapters()
    if any(adapter.info["vendor_id"] == NVIDIA for adapter in found):
        forks.skip_exit_handlers_in_child()
    # OpenGL gets too many compute shaders wrong.
    return _ranked(adapter for adapter in found if "GL" not in adapter.info["backend_type"])


def _public_api() -> bool:
    return os.environ.get("ETWGPU_PUBLIC_API") == "1"


def _rank(adapter: Adapter) -> int:
    return _PREFERENCE.get(adapter.info["adapter_type"], 2)


def _ranked(found: Iterable[Adapter]) -> tuple[Adapter, ...]:
    return tuple(sorted(found, key=_rank))
