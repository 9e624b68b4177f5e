import pytest

import etwgpu
from etwgpu import profiler
from etwgpu.runtime.gpu.device import get_device


def test_a_clock_that_reads_zero_gives_an_error_and_no_figure(monkeypatch):
    device = get_device()
    # As Metal's does for some passes.
    monkeypatch.setattr(device.driver, "time", lambda launches: [0.0] * len(launches))
    with pytest.raises(etwgpu.DeviceError, match="read zero for every dispatch"):
        profiler.ceilings.__wrapped__(device)
