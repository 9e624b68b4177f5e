"""A system that ends the GPU's work, played by a Vulkan layer."""

import json
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.drivers import did_not_run
from tests.runtime.gpu.processes import DRIVERS, in_a_process, linux_only, run_process

pytestmark = linux_only

PRELUDE = """
from etwgpu.runtime.player import sizes

def variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["FAULTY_LAYER"]), name)

def job():
    '''Uploads, setup, state, kept results and several submits a call. Every result is checked.'''
    adder, chain = load(plans.accumulate(), plans.accumulate_data()), load(plans.chain(2))
    total = np.full(4, 100, "f")
    for step in range(1, 3):
        x = np.arange(4, dtype="f") + step
        kept = chain.run([x], on_device=True)[0]
        total += (x + 2) * np.arange(4) ** 2
        pending = adder.start([kept], keep=True)
        np.testing.assert_array_equal(pending.result()[0], total)
        np.testing.assert_array_equal(pending.kept[0].numpy(), total)
        works(chain, 4 + step)
    return adder

sizes.SUBMIT_SECONDS = 0
"""


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """The environment that turns it on."""
    if not shutil.which("clang") or not Path("/usr/include/vulkan/vk_layer.h").exists():
        did_not_run("The faulty Vulkan layer needs clang and libvulkan-dev, which scripts/test gets.")
    folder = tmp_path_factory.mktemp("layer")
    library = folder / "faulty.so"
    source = Path(__file__).with_name("faulty_layer.c")
    subprocess.run(["clang", "-shared", "-fPIC", "-Wl,-z,nodelete", source, "-o", library], check=True)
    manifest = {
        "name": "VK_LAYER_faulty",
        "type": "GLOBAL",
        "library_path": str(library),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "",
        "functions": {f"vk{name}": name for name in ("GetInstanceProcAddr", "GetDeviceProcAddr")},
    }
    (folder / "faulty.json").write_text(json.dumps({"file_format_version": "1.1.0", "layer": manifest}))
    return {
        "VK_LAYER_PATH": str(folder),
        "VK_INSTANCE_LAYERS": "VK_LAYER_faulty",
        "FAULTY_LAYER": str(library),
    }


def with_prelude(script):
    return PRELUDE + textwrap.dedent(script)


@pytest.mark.parametrize(
    "driver", ["wgpu", "dawn", pytest.param("public API", marks=pytest.mark.slow)], indirect=True
)
def test_whichever_command_buffer_is_dropped_no_call_returns_wrong_data(layer, driver):
    """wgpu makes many that hold only barriers, and nothing may come of dropping those."""
    script = """
    drop_in, number, noticed = variable("drop_in"), 0, 0
    while drop_in.value == 0:
        device = get_device()
        drop_in.value = number = number + 1
        try:
            job()
        except DeviceError as error:
            assert "Load the program again" in str(error) and get_device() is not device
            noticed += 1
    assert noticed >= 10, noticed
    """
    in_a_process(with_prelude(script), **layer, **driver, ETWGPU_PORTABLE="1")


def test_a_state_that_a_dropped_call_left_unknown_is_never_used(layer, driver):
    script = """
    adder, ones = job(), np.ones(4, "f")
    failure, number = None, 0
    while not failure:
        variable("drop_in").value = number = number + 1
        pending = adder.start([ones])
        try:
            pending.result()
        except DeviceError as error:
            failure = error
    for attempt in (pending.result, lambda: adder.run([ones]), adder.store.reset):
        with pytest.raises(DeviceError, match="ended some of its work"):
            attempt()
    adder.close(), adder.store.close()
    job()
    """
    in_a_process(with_prelude(script), **layer, **driver)


def test_dawn_raises_wherever_the_device_is_lost_and_opens_it_again(layer, dawn_device):
    script = """
    adder = job()
    variable("lose_in").value = 1
    with pytest.raises(DeviceError, match="was lost"):
        adder.run([np.ones(4, "f")])
    for number in range(1, 40, 2):
        get_device()
        variable("lose_in").value = number
        with pytest.raises(DeviceError, match="was lost"):
            while True:
                job()
    job()
    """
    in_a_process(with_prelude(script), **layer, **DRIVERS["dawn"], ETWGPU_PORTABLE="1")


@pytest.mark.parametrize("number", [1, 2, 3])
def test_on_wgpu_a_lost_device_raises_or_ends_the_process_and_gives_no_result(layer, number):
    """The first of the calls that can report it is the submit, and the others are polls."""
    script = f"""
    program = load(plans.chain(2))
    works(program)
    print("worked", flush=True)
    variable("lose_in").value = {number}
    with pytest.raises(DeviceError, match="was lost"):
        while True:
            works(program)
            assert not variable("is_lost").value
    """
    done = run_process(with_prelude(script), **layer, **DRIVERS["wgpu"])
    assert done.stdout == "worked\n"
    assert done.returncode == 0 or (done.returncode == -6 and "lost" in done.stderr.lower()), done.stderr
