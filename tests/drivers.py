"""Fixtures for the drivers and for matrix units, and a plain report of the tests that found none."""

import contextlib
import os
from unittest import mock

import pytest

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import discovery
from etwgpu.runtime.gpu.device import adapters, get_device
from tests.stray_accesses import Watcher

DID_NOT_RUN = "Did not run: "


def did_not_run(reason):
    """Skips the test. With ETWGPU_TEST_ALL=1, as in CI, it fails instead."""
    if os.environ.get("ETWGPU_TEST_ALL") == "1":
        pytest.fail(DID_NOT_RUN + reason, pytrace=False)
    pytest.skip(DID_NOT_RUN + reason)


@pytest.fixture(scope="session")
def dawn_device():
    """The usual adapter, opened on Dawn whatever ETWGPU_DRIVER says."""
    try:
        return get_device(driver="dawn")
    except DeviceError as error:
        did_not_run(str(error))


@pytest.fixture(scope="session")
def watcher(dawn_device):
    return Watcher(dawn_device)


def drivers_to_test():
    """Both, unless the environment chooses one."""
    if discovery.why_wgpu_only() or os.environ.get("ETWGPU_PLAYER"):
        return [discovery.wanted_driver() or "wgpu"]
    return ["dawn"] if discovery.wanted_driver() else discovery.DRIVERS


@contextlib.contextmanager
def on_driver(driver, request):
    """A GPU runs Dawn's shaders as they are. On a software adapter, they are watched for stray accesses."""
    with mock.patch.dict(os.environ, ETWGPU_DRIVER=driver):
        if driver == "dawn" and request.getfixturevalue("dawn_device").target.software:
            with request.getfixturevalue("watcher").watching():
                yield
        else:
            yield


@pytest.fixture(params=drivers_to_test())
def each_driver(request):
    with on_driver(request.param, request):
        yield


@pytest.fixture(scope="session")
def matrix_device(dawn_device):
    """A device with matrix units: the usual one if it has them, or else the best that does."""
    if dawn_device.target.matrices:
        return dawn_device
    for index, adapter in enumerate(adapters("dawn")):
        if adapter.matrices and (device := get_device(index, driver="dawn")).target.matrices:
            return device
    did_not_run("No adapter has matrix units. Mesa 26's lavapipe does, and scripts/test gets it on Linux.")


def pytest_terminal_summary(terminalreporter):
    """Names those tests, since a count of skips would hide them."""
    missed = {}
    for report in terminalreporter.stats.get("skipped", []):
        _, found, reason = report.longrepr[2].partition(DID_NOT_RUN)
        if found:
            missed.setdefault(reason, []).append(report.nodeid.partition("[")[0])
    for reason, names in missed.items():
        terminalreporter.section(f"{len(names)} tests did not run", red=True)
        terminalreporter.line(reason)
        for name in sorted(set(names)):
            terminalreporter.line(f"  {name} ({names.count(name)})")
