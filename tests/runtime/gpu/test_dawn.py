"""What is Dawn's own. test_device.py and the player's tests run on it too."""

import numpy as np
import pytest

from etwgpu.runtime.gpu import dawn, dawn_h
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from tests.graphs import Sketch
from tests.runtime.gpu.headers import check_structs
from tests.runtime.gpu.processes import in_a_process

pytestmark = pytest.mark.usefixtures("dawn_device")


def test_each_struct_and_number_is_that_of_the_header_that_wgpudawn_ships():
    from wgpudawn._lib._wgpu_dawn import ffi, lib

    check_structs(ffi, dawn_h)
    assert lib.WGPUFeatureName_ImplicitDeviceSynchronization == dawn_h.FEATURE_THREAD_SAFETY
    assert lib.WGPUFeatureName_ChromiumExperimentalSubgroupMatrix == dawn_h.FEATURE_MATRICES
    assert lib.WGPUFeatureName_HostMappedPointer == dawn_h.FEATURE_HOST_POINTER
    for number, name in dawn_h.COMPONENT_TYPES.items():
        assert number == getattr(lib, f"WGPUSubgroupMatrixComponentType_{name.upper()}")


def test_dawn_knows_each_toggle_and_checks_bounds_only_on_a_software_adapter(dawn_device):
    """It ignores a name that it does not know."""
    from wgpudawn._lib._wgpu_dawn import ffi, lib

    names = ffi.new("const char *[1000]")
    count = lib.wgpu_dawn_all_toggles(names, ffi.new("const char *[1000]"), ffi.new("int[1000]"), 1000)
    known = {ffi.string(name).decode() for name in names[0:count]}
    assert known >= {*dawn.TOGGLES_ON, *dawn.TOGGLES_ON_GPU, *dawn.TOGGLES_OFF}
    count = lib.wgpu_dawn_device_toggles(ffi.cast("WGPUDevice", dawn_device.driver.device.value), names, 1000)
    on = {ffi.string(name).decode() for name in names[0:count]}
    assert on >= set(dawn.TOGGLES_ON) and not on & set(dawn.TOGGLES_OFF)
    assert ("disable_robustness" in on) != dawn_device.target.software


def test_a_later_process_takes_its_shaders_from_the_cache_unless_that_is_damaged(tmp_path):
    script = """
    from etwgpu.runtime.gpu.dawn_cache import ShaderCache
    stored, store = [], ShaderCache._store
    ShaderCache._store = lambda self, *blob: (stored.append(blob), store(self, *blob))[1]
    get_device()
    stored.clear()
    works(load(plans.chain(2)))
    print(len(stored))
    """

    def blobs_made():
        return int(in_a_process(script, ETWGPU_DRIVER="dawn", ETWGPU_CACHE=str(tmp_path)).stdout)

    cold = blobs_made()
    assert cold > 0 and blobs_made() == 0
    for entry in (tmp_path / "shaders").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert blobs_made() == cold


def test_each_driver_has_its_own_cached_plan(dawn_device, tmp_path, monkeypatch):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    g = Sketch()
    g.graph.outputs = [g("sum.dim_IntList", g.input(3, 500), [1])]
    x = np.ones((3, 500), "f")
    for device in [dawn_device, get_device(driver="wgpu")] * 2:
        (sums,) = GraphRunner(g.graph, WeightStore(device, g.data.__getitem__)).run([x])
        assert sums.tolist() == [500] * 3
    assert len(list((tmp_path / "plans").iterdir())) == 2


@pytest.mark.parametrize("host_bound", [False, True])
def test_a_long_call_keeps_its_order_in_several_submits_or_in_one(host_bound):
    """From the second call on, the whole of it is encoded ahead. The first call's wait shapes the third."""
    script = f"""
    transfers.SHORT_WAIT_SECONDS = transfers.LONG_WAIT_SECONDS = {1000 * host_bound}
    from etwgpu.runtime.gpu import dawn
    length = 20 * dawn.FIRST_BATCH + 1
    program = load(plans.chain(length))
    for start in range(4):
        before, x = get_device().driver.submission, np.arange(start, start + 99, dtype="f")
        np.testing.assert_array_equal(program.run([x])[0], x + length)
        in_one = get_device().driver.submission == before + 1
        assert in_one == ({host_bound} and start >= 2)
    """
    in_a_process(script, ETWGPU_DRIVER="dawn")


def test_a_buffer_that_dawn_cannot_allocate_raises_and_the_program_goes_on():
    """Dawn has a link for a buffer's descriptor that makes the allocation fail."""
    script = """
    from etwgpu.runtime.gpu import webgpu_h as h
    program = load(plans.chain(2))
    works(program)
    fake = h.struct("FakeOOM", chain=h.Chain, at_map=ctypes.c_uint32 * 2, at_device=ctypes.c_uint32)
    link, descriptor = fake(h.Chain(type=0x00050040), at_device=1), h.BufferDescriptor
    h.BufferDescriptor = lambda **fields: descriptor(ctypes.addressof(link), **fields)
    with pytest.raises(DeviceError, match="The GPU is out of memory"):
        works(program, 9000)
    h.BufferDescriptor = descriptor
    works(program, 9000)
    """
    in_a_process(script, ETWGPU_DRIVER="dawn")
