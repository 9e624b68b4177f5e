"""Chooses which of our drivers to measure, and makes a process use one of them."""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from benchmarks.common import note

if TYPE_CHECKING:
    from etwgpu.runtime.gpu.device import Device

# By name: the package that brings it.
DRIVERS = {"wgpu": "wgpu", "dawn": "wgpudawn"}


def add_option(options: argparse.ArgumentParser) -> None:
    named = os.environ.get("ETWGPU_DRIVER")
    options.add_argument(
        "--drivers",
        nargs="+",
        choices=DRIVERS,
        default=[named] if named in DRIVERS else list(DRIVERS),
        help="ours to measure (default: the one in ETWGPU_DRIVER, or all)",
    )


def installed(wanted: Sequence[str]) -> list[str]:
    found = []
    for driver in dict.fromkeys(wanted):
        if importlib.util.find_spec(DRIVERS[driver]):
            found.append(driver)
        else:
            note(f"{driver} is left out: {DRIVERS[driver]} is not installed")
    if not found:
        raise SystemExit("No driver is left to measure. Dawn comes with: pip install '.[dawn]'")
    return found


def use(driver: str) -> "Device":
    """Opens this process's device on `driver`. No other may stand in, or its times would get this name."""
    os.environ["ETWGPU_DRIVER"] = driver
    from etwgpu.runtime.gpu.device import get_device

    device = get_device()
    if device.target.dawn != (driver == "dawn"):
        raise RuntimeError(f"{device.name} did not open on {driver}; `etwgpu doctor` says why")
    return device


def has_matrix_units(driver: str) -> bool:
    return bool(use(driver).target.matrices)
