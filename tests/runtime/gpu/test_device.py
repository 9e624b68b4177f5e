import os
import re

import pytest

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.runtime.gpu import wgpu_native
from etwgpu.runtime.gpu.device import Device, adapters, get_device
from etwgpu.runtime.gpu.discovery import why_slow
from tests.drivers import did_not_run
from tests.runtime.gpu.headers import check_structs
from tests.runtime.gpu.processes import WGPU, in_a_process, linux_only


@pytest.fixture(params=["wgpu", "dawn"])
def device(request):
    return request.getfixturevalue("dawn_device") if request.param == "dawn" else get_device(driver="wgpu")


def test_the_fast_driver_runs_unless_the_library_is_another(monkeypatch):
    monkeypatch.delenv("ETWGPU_PUBLIC_API", raising=False)
    monkeypatch.setenv("ETWGPU_DRIVER", "wgpu")
    assert isinstance(get_device().driver, wgpu_native.WgpuNative) and why_slow() is None
    fast = get_device()
    monkeypatch.setattr(wgpu_native, "VERSION", "28.0.0.0")
    slow = Device(adapters()[0], portable=False)
    assert "public API" in slow.driver.name and "etwgpu binds 28.0.0.0" in why_slow()
    assert (slow.name, slow.target, slow.adapter.features) == (fast.name, fast.target, fast.adapter.features)


def test_each_struct_is_laid_out_as_in_the_header_that_wgpu_ships():
    from wgpu.backends.wgpu_native import ffi

    check_structs(ffi, wgpu_native)


def test_each_compiling_thread_gets_its_own_error(device):
    sources = [
        f"@compute @workgroup_size(1) fn main() {{ let x = {value}; }}" for value in ("one", 2, "three")
    ]
    first, second, third = (device.compile(Shader(source, (), trusted=True), False) for source in sources)
    for future, name in ((first, "one"), (third, "three")):
        with pytest.raises(DeviceError, match=f"refused(?s:.*){name}"):
            future.result()
    assert second.exception() is None


def test_adapters_are_chosen_by_index_or_name():
    device = get_device(0)
    assert get_device(device.name[:6].upper()) is device and get_device("0") is device
    for selector in ("no such adapter", 15, -1):
        with pytest.raises(DeviceError, match="No adapter matches .* 0: "):
            get_device(selector)


def test_a_lost_device_raises(driver):
    script = """
    program = load(plans.chain(2))
    for _ in range(8):
        works(program)
    kept = program.run([np.zeros(2, "f")], on_device=True)[0]
    driver = get_device().driver
    driver.gpu.destroy() if "public" in driver.name else undeclared("wgpuDeviceDestroy")(driver.device)
    for attempt in (lambda: works(program, 2), lambda: works(program, 9000), kept.numpy, program.store.reset):
        with pytest.raises(DeviceError, match="lost"):
            attempt()
    program.close(), program.store.close()
    """
    in_a_process(script, **driver)


@linux_only
@pytest.mark.parametrize("driver", ["wgpu", "dawn"], indirect=True)
def test_running_out_of_memory_raises_and_the_program_goes_on(driver):
    script = """
    import resource
    program = load(plans.chain(2))
    works(program)
    size = min(get_device().target.max_binding_bytes, 128 << 20)
    x, hoard = np.zeros(size // 4, "f"), []
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    # A software driver allocates address space. A GPU has to be filled.
    if get_device().target.software:
        resource.setrlimit(resource.RLIMIT_AS, (used + 6 * size, -1))
    with pytest.raises(DeviceError, match="out of memory"):
        while True:
            hoard.append(program.run([x], on_device=True))
    hoard.clear()
    works(program)
    """
    if get_device().target.software:
        # Mesa 26's lavapipe crashes where it gets no memory. The system's may be older.
        if driver is not WGPU:
            pytest.skip("Dawn does not run on an older one. test_dawn.py has it report the error.")
        driver = driver | {"VK_DRIVER_FILES": None}
        describe = "from etwgpu.runtime.gpu.device import adapters; print([a.info for a in adapters()][:1])"
        if not re.search(r"Mesa 2[23]\.", in_a_process(describe, **WGPU, VK_DRIVER_FILES=None).stdout):
            did_not_run("Running out of memory takes a GPU, or a system with Mesa 22 or 23.")
    in_a_process(script, **driver)


@linux_only
def test_use_after_fork_raises(driver):
    script = """
    program = load(plans.chain(2))
    works(program)
    if (child := os.fork()) == 0:
        for attempt in (lambda: works(program), get_device):
            with pytest.raises(DeviceError, match="spawn"):
                attempt()
        program.close()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    works(program)
    """
    in_a_process(script, **driver)


@linux_only
def test_a_forked_child_can_leave_before_the_exit_handlers_of_libraries():
    script = """
    import atexit
    from etwgpu.runtime.gpu import forks
    libc = ctypes.CDLL(None)
    libc.on_exit(libc.abort, None)
    forks.skip_exit_handlers_in_child()
    if (child := os.fork()) == 0:
        atexit.register(print, "from Python")
        libc.puts(b"from C")
        sys.exit(7)
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) - 7)
    """
    assert sorted(in_a_process(script).stdout.splitlines()) == ["from C", "from Python"]


def test_a_process_ends_quietly_with_a_program_open_and_calls_in_flight(driver):
    script = """
    program = load(plans.chain(2))
    for _ in range(8):
        works(program)
    kept = program.run([np.zeros(2, "f")], on_device=True)
    pending = [program.start([np.zeros(100_000, "f")]) for _ in range(3)]
    sys.modules["os"].survivor = (program, kept, pending)
    assert ("wgpu" in sys.modules) == (os.environ["ETWGPU_PUBLIC_API"] == "1")
    """
    assert in_a_process(script, ETWGPU_DEVICE="0", **driver).stderr == ""


def test_a_library_that_cannot_be_loaded_is_named(tmp_path):
    script = """
    with pytest.raises(DeviceError, match="unset WGPU_LIB_PATH"):
        get_device()
    """
    in_a_process(script, WGPU_LIB_PATH=str(tmp_path / "missing"), **WGPU)


@linux_only
@pytest.mark.parametrize(
    "driver", ["wgpu", "dawn", pytest.param("public API", marks=pytest.mark.slow)], indirect=True
)
def test_an_interrupt_at_any_line_leaves_a_usable_program(driver):
    script = """
    def interrupted_at(line, call):
        def trace(frame, event, arg):
            nonlocal line
            code = frame.f_code
            # Python drops whatever a finalizer raises.
            if code.co_name == "__del__" or "etwgpu/runtime" not in code.co_filename:
                return None
            line -= event == "line"
            if line == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return line <= 0

    transfers.SEAL_AFTER = 0
    for n in (3, 5000):
        line, more = 0, True
        while more:
            line, program = line + 1, load(plans.chain(2))
            works(program)
            more = interrupted_at(line, lambda: works(program, n))
            for size in (n, 3) if line % 2 else (3, n):
                works(program, size)
        assert line > 100
    """
    in_a_process(script, **driver)


@linux_only
def test_without_a_driver_the_error_says_what_to_install():
    script = """
    with pytest.raises(DeviceError, match="No WebGPU adapter .* mesa-vulkan-drivers"):
        get_device()
    """
    assert (
        in_a_process(script, VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull, ETWGPU_DRIVER="").stderr
        == ""
    )


def test_portable_means_the_default_limits_and_a_software_driver_is_named_once():
    script = """
    from etwgpu.plan.target import Target
    device = get_device()
    assert get_device().target == Target(software=device.target.software)
    assert not device.features
    assert device.driver.limits["max-storage-buffers-per-shader-stage"] == 8
    print(int(device.target.software))
    """
    done = in_a_process(script, ETWGPU_PORTABLE="1", ETWGPU_DEVICE="", ETWGPU_DRIVER="")
    assert done.stderr.count("runs slowly on the CPU") == int(done.stdout)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("driver", ["wgpu", "dawn"], indirect=True)
def test_many_calls_and_loads_leak_nothing(driver):
    script = """
    rng = np.random.default_rng(0)

    def memory():
        return np.array([int(open("/proc/self/statm").read().split()[1]), live_objects()])

    def exercise(calls, loads):
        for n in rng.integers(0, 20_000, calls):
            works(program, n)
        for _ in range(loads):
            other = load(plans.accumulate(100_000), plans.accumulate_data(100_000))
            other.run([np.ones(100_000, "f")], on_device=True)
            other.close(), other.store.close()

    program = load(plans.chain(2))
    exercise(1000, 20)
    before, gpu_bytes = memory(), program.gpu_bytes
    exercise(10_000, 200)
    assert (memory() <= 1.02 * before).all() and program.gpu_bytes <= 1.02 * gpu_bytes, (before, memory())
    """
    in_a_process(script, **driver)


@pytest.mark.parametrize("driver", ["wgpu", "dawn"], indirect=True)
def test_a_call_that_was_encoded_ahead_in_vain_is_freed(driver):
    script = """
    import gc

    def objects(close):
        program = load(plans.chain(2))
        for n in [3] * 2 + [9] * 8 + [3] * 8:
            works(program, n)
        if close:
            program.close()
        program.cycle = program
        del program
        gc.collect()
        get_device().driver.finish()
        return live_objects()

    transfers.SEAL_SECONDS = 1e9
    assert objects(True) == objects(False) == objects(True) > 0
    """
    in_a_process(script, **driver)


@linux_only
@pytest.mark.parametrize("driver", ["wgpu", "dawn"], indirect=True)
def test_ctrl_c_ends_a_wait_for_the_gpu(driver):
    """The interrupt must find the result still missing, so the work doubles until it does."""
    script = """
    import signal
    from etwgpu.runtime.gpu import speed
    from etwgpu.runtime.gpu.driver import Commands, Usage
    driver = get_device().driver
    pipeline = get_device().compile(speed.MULTIPLY, False).result()
    buffers = [driver.buffer(64 * speed.GROUP_BYTES) for _ in range(2)]
    group = driver.group(pipeline.layout, [(buffer, 0, buffer.size) for buffer in buffers])
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def is_interrupted_early(count):
        staging = driver.buffer(16, Usage.DOWNLOAD)
        driver.run(Commands((), [(pipeline, group, 64, 1)] * count, [(buffers[1], 0, staging, 0, 16)]))
        driver.map(staging)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            driver.wait(staging)
            signal.pause()
        except KeyboardInterrupt:
            return not staging.mapping.answer.args

    assert any(is_interrupted_early(2**n) for n in range(14))
    works(load(plans.chain(2)))
    """
    in_a_process(script, **driver)
