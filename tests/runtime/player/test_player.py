import gc
import sys

import numpy as np
import pytest

from etwgpu.errors import FormatError, InputError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.plan.plan import Buffer, Plan
from etwgpu.runtime.gpu import copying
from etwgpu.runtime.gpu.device import Device, adapters, get_device
from etwgpu.runtime.gpu.speed import Speed
from etwgpu.runtime.player import sizes, transfers, uploads
from etwgpu.runtime.player.player import Player
from etwgpu.runtime.player.sizes import Outgrown
from etwgpu.runtime.player.weights import WeightStore
from tests.runtime import plans


@pytest.fixture(scope="module", params=["wgpu", "dawn", "public API, default limits"])
def device(request):
    if request.param == "wgpu":
        return get_device(driver="wgpu")
    if request.param == "dawn":
        return request.getfixturevalue("dawn_device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ETWGPU_PUBLIC_API", "1")
        device = Device(adapters("wgpu")[0], portable=True)
    assert "public API" in device.driver.name
    return device


def store_of(device, data=None):
    return WeightStore(device, lambda key: memoryview(data[key]))


def call(player, x, **options):
    return player.start([x], {"n": x.shape[0]}, **options).result()


def test_one_player_grows_shrinks_and_empties_without_compiling(device):
    player = Player(plans.chain(5), store_of(device))
    compiled = device.compiled
    for n in (1, 63, 65, 0, 70_000, 3, 3, 3, 70_001):
        x = np.arange(n, dtype="f")
        y, *rest = call(player, x)
        np.testing.assert_array_equal(y, x + 5)
        assert rest == [n, True, 2.5, None] and rest[1] is True
        assert player.counters.dispatches == (5 if n else 0)
    assert (player.counters.resizes, player.counters.submits, device.compiled) == (7, 9, compiled)


def test_a_static_plan_never_resizes(device):
    player = Player(plans.chain(2, n=9), store_of(device))
    for value in range(3):
        assert player.start([np.full(9, value, "f")], {}).result()[0].tolist() == [value + 2] * 9
    assert player.counters.resizes == 0


def test_sensible_bounds_are_allocated_once(device):
    player = Player(plans.chain(3, n=sym.symbol("n", 1, 4096)), store_of(device))
    before = player.gpu_bytes
    np.testing.assert_array_equal(call(player, np.zeros(4096, "f"))[0], 3)
    assert player.gpu_bytes == before


def test_more_workgroups_than_one_dimension_holds(device):
    x = np.arange(140_001, dtype="f")
    np.testing.assert_array_equal(call(Player(plans.chain(width=1), store_of(device)), x)[0], x + 1)


def test_strided_and_read_only_inputs(device):
    player = Player(plans.chain(), store_of(device))
    for x in (np.arange(20, dtype="f")[::-2], np.broadcast_to(np.float32(4), (7,))):
        np.testing.assert_array_equal(call(player, x)[0], x + 1)


def test_large_tensors_are_copied_by_several_threads(device, monkeypatch):
    monkeypatch.setattr(copying, "COPY_THREADS", 3)
    x = np.arange(1_000_003, dtype="f")
    np.testing.assert_array_equal(call(Player(plans.chain(), store_of(device)), x)[0], x + 1)


@pytest.mark.parametrize("dtype", [DType.bool, DType.bfloat16, DType.int64])
def test_tensors_that_end_inside_a_word(device, dtype):
    port = plans.vector(plans.N, 0, dtype=dtype)
    plan = Plan(plans.PAGE, [Buffer("input", plans.N * dtype.itemsize)], inputs=[port], outputs=[port, port])
    player = Player(plan, store_of(device))
    for n in (1, 7, 2):
        x = (np.arange(n) % 3 + n % 2).astype(dtype.numpy)
        pending = player.start([x], {"n": n}, keep=True)
        for y in (*pending.result(), pending.kept[0].numpy()):
            np.testing.assert_array_equal(y, x, strict=True)


def test_pages_and_device_tensors_cross_each_other(device):
    small, large = (Player(plans.paged(segment), store_of(device)) for segment in (1024, 2048))
    for n in (700, 256, 1, 0, 257):
        x = np.arange(n, dtype="f")
        (first,) = call(small, x, keep=True, read=False)
        (second,) = call(large, first, keep=True, read=False)
        np.testing.assert_array_equal(call(small, second)[0], x + 3)
        np.testing.assert_array_equal(first.numpy(), x + 1)
    with pytest.raises(Outgrown):
        call(small, np.zeros(769, "f"))


def test_a_call_that_moves_more_than_one_staging_buffer_holds(device, monkeypatch):
    monkeypatch.setattr(device, "target", type(device.target)(max_binding_bytes=1024))
    player = Player(plans.paged(1024), store_of(device))
    for n in (10, 700, 300):
        pending = player.start([x := np.arange(n, dtype="f")], {"n": n}, keep=True)
        np.testing.assert_array_equal(pending.result()[0], x + 1)
        np.testing.assert_array_equal(pending.kept[0].numpy(), x + 1)


def test_calls_in_flight_keep_their_own_inputs_and_results(device):
    player = Player(plans.chain(3), store_of(device))
    inputs = [np.full(n, n, "f") for n in (5, 5, 900, 2, 5, 5000)]
    pending = [player.start([x], {"n": x.size}) for x in inputs]
    del pending[1], inputs[1]
    player.close()
    for x, call in reversed(list(zip(inputs, pending, strict=True))):
        np.testing.assert_array_equal(call.result()[0], x + 3)


def test_a_result_feeds_the_next_call_before_it_is_read(device):
    player = Player(plans.chain(), store_of(device))
    current = player.start([np.zeros(1, "f")], {"n": 1}, keep=True)
    for step in range(1, 6):
        following = player.start(current.kept[:1], {"n": 1}, keep=True)
        assert current.result()[0].tolist() == [step]
        current = following


def test_players_share_state_and_derived_weights_and_drop_the_raw_ones(device):
    store, ones = store_of(device, plans.accumulate_data()), np.ones(4, "f")
    first, second = (Player(plans.accumulate(), store) for _ in range(2))
    assert store.gpu_bytes == 16 + 16
    assert call(first, ones)[0].tolist() == [100, 101, 104, 109]
    assert call(second, ones)[0].tolist() == [100, 102, 108, 118]
    store.reset()
    assert call(second, -ones)[0].tolist() == [100, 99, 96, 91]
    gc.disable()
    try:
        first.close()
        second.close()
        assert store.gpu_bytes == 16
    finally:
        gc.enable()


def test_weights_of_any_sizes_come_in_chunks_through_reused_staging(device, monkeypatch):
    monkeypatch.setattr(copying, "BYTES_PER_THREAD", 1 << 12)
    monkeypatch.setattr(copying, "COPY_THREADS", 3)
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr(uploads, "STAGING_BYTES", 1 << 15)
    data = np.random.default_rng(0).integers(1, 256, 300_003, np.uint8)
    spans = [(4096, 200_001), (8, 1), (12, 4099), (0, 1 << 15), (300_000, 11), (16, 6)]
    weights = [Buffer("weight", size, key="w", offset=start) for start, size in spans]
    outputs = [plans.vector(size, n, dtype=DType.uint8) for n, (_, size) in enumerate(spans)]
    in_parts = WeightStore(device, None, part=lambda key, start, stop: data[start:stop].data)
    for store in (store_of(device, {"w": data}), in_parts):
        results = Player(Plan(plans.PAGE, weights, outputs=outputs), store).start([], {}).result()
        for result, (start, size) in zip(results, spans, strict=True):
            np.testing.assert_array_equal(result, np.pad(data, (0, 8))[start : start + size])


def test_a_weight_that_was_cut_short_by_a_failure_is_uploaded_again(device, monkeypatch):
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 1 << 10)
    monkeypatch.setattr(uploads, "STAGING_BYTES", 1 << 12)
    data = np.random.default_rng(0).integers(1, 256, 20_000, np.uint8)
    readable = 10_000

    def part(key, start, stop):
        if stop > readable:
            raise FormatError("it is gone")
        return data[start:stop].data

    store = WeightStore(device, None, part=part)
    weight = Buffer("weight", data.size, key="w")
    plan = Plan(plans.PAGE, [weight], outputs=[plans.vector(data.size, 0, dtype=DType.uint8)])
    # Its traceback keeps the half-filled buffer alive.
    with pytest.raises(FormatError) as failure:
        Player(plan, store)
    readable = data.size
    np.testing.assert_array_equal(Player(plan, store).start([], {}).result()[0], data)
    assert failure.match("it is gone")


def test_a_reset_that_fails_changes_no_state(device):
    data = plans.accumulate_data() | {"lost": np.ones(4, "f")}

    def read(key):
        if key not in data:
            raise FormatError("it is gone")
        return memoryview(data[key])

    store = WeightStore(device, read)
    player = Player(plans.accumulate(), store)
    store.get([Buffer("state", 16, key="lost", name="another")], uploads.Uploader(device.driver))
    call(player, np.ones(4, "f"))
    del data["lost"]
    with pytest.raises(FormatError):
        store.reset()
    assert call(player, np.zeros(4, "f"))[0].tolist() == [100, 101, 104, 109]


@pytest.mark.parametrize("profiled", [False, True])
def test_a_failure_in_any_stage_leaves_the_state_as_it_was(device, profiled):
    if profiled and not device.features:
        device = get_device()
    player = Player(plans.ledger(), store_of(device))
    total = np.zeros(4, "i")

    def run(x):
        return player.start([np.array(x, "i")], {}, timings=[] if profiled else None).result()[0]

    for x, error in [
        ([1, -5, 0, 1], InputError),
        ([90, 1, -5, 1], InputError),
        ([7, 1, 1, 1], InputError),
        ([101, 1, 1, 1], Outgrown),
    ]:
        total = (total + [1, 2, 3, 4]) * 2
        np.testing.assert_array_equal(run([1, 2, 3, 4]), total)
        with pytest.raises(error):
            run(x)
    np.testing.assert_array_equal(run([0, 0, 0, 0]), total * 2)


def test_an_interrupted_call_is_undone_as_far_as_it_came(each_driver):
    player = Player(plans.ledger(), store := store_of(get_device()))
    x = np.arange(1, 5, dtype="i")
    line = 0
    interrupted = True
    while interrupted:
        store.reset()
        player.start([x], {})
        left = line = line + 1

        def trace(frame, event, arg):
            nonlocal left
            if frame.f_code.co_name in ("_play", "_send", "send", "receive", "_finish_and_submit"):
                left -= event == "line"
                if left == 0:
                    raise KeyboardInterrupt
                return trace

        sys.settrace(trace)
        try:
            player.start([x], {})
            interrupted = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert player.start([0 * x], {}).result()[0].tolist() == list(x * (4 if interrupted else 12))
    assert line > 50


def test_calls_that_were_sealed_in_vain_leave_no_trace_in_the_state(device, monkeypatch):
    monkeypatch.setattr(transfers, "SEAL_SECONDS", 1e9)
    sealed, seal = [], device.driver.seal
    monkeypatch.setattr(device.driver, "seal", lambda *args: sealed.append(seal(*args)))
    store = store_of(device)
    total = np.zeros(256, "f")
    for _ in range(2):
        player = Player(plans.counter(), store)
        for step, n in enumerate([3] * 8 + [200] * 8 + [2] * 8):
            total[:n] += step
            np.testing.assert_array_equal(call(player, np.full(n, step, "f"))[0], total)
        player.close()
    assert len(sealed) >= 6


def test_a_size_read_back_from_the_data_sizes_the_rest_of_the_call(device):
    player = Player(plans.positives(), store_of(device))
    for values in ([3, -1, 4], [-1], list(range(-5, 40)), [3, -1, 4]):
        x = np.array(values, "i")
        y, count = call(player, x)
        assert y.tolist() == x[x > 0].tolist() * 50 and count == (x > 0).sum()


def test_faults_and_checks_raise_and_leave_the_player_usable(device):
    player = Player(plans.positives(), store_of(device))
    with pytest.raises(InputError, match=r"^\{x\}: -12 is too low among 2 values$"):
        call(player, np.array([1, -12], "i"))
    with pytest.raises(InputError, match="found 7 of 8, which is unlucky"):
        call(player, np.arange(8, dtype="i"))
    assert call(player, np.array([1, -2], "i"))[1] == 1


def test_a_profile_times_each_dispatch_that_ran(each_driver):
    player, timings = Player(plans.paged(1 << 20), store_of(get_device())), []
    x = np.arange(262_144 + 64, dtype="f")
    np.testing.assert_array_equal(call(player, x, timings=timings)[0], x + 1)
    assert [(timing.groups, timing.traffic) for timing in timings] == [(4096, 2 << 20), (1, 512)]
    assert all(0 < timing.seconds < 10 for timing in timings)


@pytest.mark.parametrize("length", [35, 37, 100])
def test_a_long_plan_at_a_new_size_runs_each_step_once(device, length):
    player = Player(plans.chain(length), store_of(device))
    for n in (5, 5, 5, 70, 3):
        np.testing.assert_array_equal(call(player, np.arange(n, dtype="f"))[0], np.arange(n) + length)


def test_submits_are_cut_by_the_work_at_the_live_sizes(device, monkeypatch):
    monkeypatch.setattr(device, "speed", Speed(1, flops_per_second=1000 / sizes.SUBMIT_SECONDS))
    player = Player(plans.chain(12), store_of(device))
    for n, submits in [(80, 1), (300, 4), (2000, 12), (3, 1)]:
        for start in range(8):
            x = np.arange(start, start + n, dtype="f")
            pending = player.start([x], {"n": n})
            np.testing.assert_array_equal(pending.result()[0], x + 12)
        before = device.driver.submission
        call(player, x)
        assert device.driver.submission - before == submits
