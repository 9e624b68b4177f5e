import json
from dataclasses import replace

import numpy as np
import pytest

from etwgpu import cli
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu import device as devices
from etwgpu.runtime.gpu import self_test, speed, survey
from etwgpu.runtime.gpu.device import Device, adapters, get_device
from tests.graphs import GPU, Sketch, live
from tests.shaders.running import check_calls, runner_for, small


def spoil(monkeypatch, name, right, wrong):
    """Makes a self-test's shader do what a faulty driver would."""
    make = getattr(self_test, name)

    def spoiled(*arguments):
        test = make(*arguments)
        assert right in test.shader.source
        return test._replace(shader=replace(test.shader, source=test.shader.source.replace(right, wrong)))

    monkeypatch.setattr(self_test, name, spoiled)


def test_both_drivers_find_the_subgroup_size_that_dawn_reports(dawn_device):
    size = min(dawn_device.adapter.min_subgroup, 32)
    assert dawn_device.target.subgroup == get_device(driver="wgpu").target.subgroup == size
    assert not dawn_device.turned_off and not get_device(driver="wgpu").turned_off


@pytest.mark.parametrize(("registers", "threads"), [(1, 4), (160, 256)])
def test_the_shaders_that_provoke_a_small_subgroup_find_a_usable_size(registers, threads):
    device = get_device(driver="wgpu")
    test = self_test.subgroups("", threads, registers)
    assert test.run(device.driver, device.compile(test.shader, False).result()) >= device.target.subgroup


def test_lanes_in_another_order_limit_the_shuffles(monkeypatch):
    spoil(monkeypatch, "subgroups", "gap % size)", "select(gap % size, 1u, gap == 2u))")
    assert Device(adapters("wgpu")[0], portable=False).target.subgroup == 2


def test_routes_that_fail_are_turned_off_and_doctor_says_so(matrix_device, monkeypatch, capsys, tmp_path):
    spoil(monkeypatch, "subgroups", "gap % size)", "0u)")
    spoil(monkeypatch, "half_floats", "fma(a, b, c)", "fma(a, c, b)")
    spoil(monkeypatch, "packed_dots", "dot4I8Packed", "no_such_function")
    spoil(monkeypatch, "matrices", "col_major", "row_major")
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    device = Device(matrix_device.adapter, portable=False)
    target = device.target
    assert (target.subgroup, target.f16, target.packed_dot) == (0, False, False)
    assert not [shape for shape in target.matrices if shape.terms in ("f16", "i8")]
    assert not (tmp_path / "devices").exists()

    g = Sketch()
    sums = g("sum.dim_IntList", g("mm", g.input(40, 64), g.input(64, 300)), [1])
    runner = runner_for(g, sums, device=device, precision="f16")
    check_calls(runner, lambda r: [small(r, 40, 64), small(r, 64, 300)], lambda a, b: [(a @ b).sum(1)])

    monkeypatch.setattr(devices, "_opened", {(adapter, False): device for adapter in adapters()})
    assert cli.main(["doctor", "--json"]) == 0
    said = json.loads(capsys.readouterr().out)
    assert len(said["turned_off"]) == 5
    assert all(route in " ".join(said["advice"]) for route in said["turned_off"])


def test_a_later_opening_takes_the_survey_from_the_cache_unless_that_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    adapter = adapters("wgpu")[0]
    first = Device(adapter, portable=False)
    spoil(monkeypatch, "packed_dots", "dot4I8Packed", "no_such_function")
    assert Device(adapter, portable=False).target == first.target
    (entry,) = (tmp_path / "devices").iterdir()
    for damage in (b"", b"[8, 0, 0, 0]", b"null"):
        entry.write_bytes(damage)
        assert Device(adapter, portable=False).turned_off == (survey.PACKED_DOTS,)


@pytest.mark.parametrize("cores", [1, 2, 7, 64, 132, 1023])
def test_the_search_finds_any_number_of_cores_without_a_long_dispatch(cores):
    tried = []
    assert speed.largest(lambda count: tried.append(count) or count <= cores, 1024) == cores
    assert max(tried) <= 2 * cores


def test_a_clock_that_reads_zero_leaves_the_device_unknown(monkeypatch):
    device = get_device(driver="wgpu")
    monkeypatch.setattr(speed, "_COPY_GROUPS", 64)
    monkeypatch.setattr(device.driver, "time", lambda launches: [0.0] * len(launches))
    pipelines = [device.compile(shader, False).result() for shader in (speed.COPY, speed.MULTIPLY)]
    assert speed.measure(device.driver, *pipelines) == speed.Speed()


def test_the_public_api_measures_the_tick_that_the_library_reports(monkeypatch):
    reported = get_device(driver="wgpu").driver._tick()
    monkeypatch.setenv("ETWGPU_PUBLIC_API", "1")
    measured = Device(adapters("wgpu")[0], portable=False).driver._tick()
    np.testing.assert_allclose(np.log2(measured), np.log2(reported), atol=1)


def tile_of(target, m, n, k):
    g = Sketch()
    first, *_ = live(g.plan(g("mm", g.input(m, k), g.input(k, n)), target=target))
    rows, columns, *_, split_k = map(int, first.label.split()[-1].replace("/", "x").split("x"))
    return rows * columns, split_k


def test_only_a_gpu_measured_to_have_large_cores_gets_large_tiles():
    assert tile_of(GPU, 4096, 4096, 4096)[0] == 128 * 128
    apple = Target(max_workgroup_bytes=32 << 10, subgroup=32).measured(40, 35)
    unmeasured = Target(max_workgroup_bytes=48 << 10, subgroup=32)
    assert all(tile_of(target, 4096, 4096, 4096)[0] <= 64 * 64 for target in (apple, unmeasured, Target()))


def test_more_cores_get_smaller_tiles_and_slower_memory_fewer_partial_sums():
    assert tile_of(GPU, 256, 256, 64)[0] < tile_of(GPU.measured(4, 16), 256, 256, 64)[0]
    assert tile_of(GPU, 1024, 1024, 4096)[1] > tile_of(GPU.measured(132, 128), 1024, 1024, 4096)[1]
