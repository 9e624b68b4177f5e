import numpy as np
import pytest

from etwgpu.ir.tensor import build
from etwgpu.ops import bounds, registry
from tests.graphs import Sketch


def test_the_watcher_finds_a_read_past_the_end(watcher, monkeypatch):
    if not watcher.device.target.software:
        pytest.skip("On a GPU, the read would be a real one.")
    monkeypatch.setenv("ETWGPU_DRIVER", "dawn")
    monkeypatch.setattr(bounds, "require_in_bounds", lambda tensor: None)
    monkeypatch.setitem(registry.LOWERINGS, "test.beyond.default", lambda x: build([1], lambda _: x.at(40)))
    g = Sketch()
    with pytest.raises(AssertionError, match="Element 10 of 1 was accessed"), watcher.watching():
        g.load(g("test.beyond.default", g.input(4)))(np.ones(4, "f"))
