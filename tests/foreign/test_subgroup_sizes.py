"""Lavapipe's subgroups are as wide as its vectors, which a variable sets. The other tests have 8 lanes.

With 32, its shuffles stay within 16 lanes, which the self-test must find. Most GPUs have the real thing.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from etwgpu.runtime.gpu.device import adapters
from tests.drivers import did_not_run
from tests.runtime.gpu.processes import in_a_process

WITH_SHUFFLES = """
from etwgpu.cli.op_checks import CHECKS
names = ("row sum", "argmax", "int4 product of one row, f32", "attention of one query, f32", "attention, f16")
for driver in ("wgpu", "dawn"):
    device = get_device(driver=driver)
    assert device.target.subgroup == {lanes} and not device.turned_off, (device.target, device.turned_off)
    for name in names:
        check = CHECKS[name]
        assert check.error(check.runner(device), seed=0) <= check.tolerance, (driver, name)
"""


def environment(lanes):
    if not any("llvmpipe" in adapter.name for adapter in adapters("dawn")):
        did_not_run("Other subgroup sizes need Mesa 26's lavapipe, which scripts/test gets on Linux.")
    return {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes), "ETWGPU_DEVICE": "llvmpipe"}


@pytest.mark.parametrize("lanes", [4, 16, 32])
def test_the_size_is_found_and_the_kernels_that_shuffle_are_right(lanes, dawn_device):
    in_a_process(WITH_SHUFFLES.format(lanes=min(lanes, 16)), **environment(lanes))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16, 32])
def test_all_op_tests(lanes, dawn_device):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "", "tests/ops"]
    # At these sizes lavapipe has no matrix units, and their tests are skipped.
    variables = os.environ | environment(lanes) | {"ETWGPU_TEST_ALL": "0"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
