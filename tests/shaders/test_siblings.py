"""Horizontal fusion."""

from dataclasses import replace

import numpy as np
import pytest

from etwgpu.errors import InputError
from etwgpu.ir import sym
from etwgpu.shaders import siblings
from etwgpu.shaders.kernels.matmul.tiles import Tile
from tests.graphs import GPU, I64, Sketch, live
from tests.shaders.running import check_calls, runner_for, small


def test_kernels_of_other_shapes_and_sizes_share_a_dispatch():
    """They differ in their parameters, workgroup sizes and workgroup arrays, and two share an input."""
    m, n = sym.symbol("m", 1, 900, 9), sym.symbol("n", 1, 900, 9)
    g = Sketch()
    x, y, z = g.input(m, 700), g.input(n, 900, dtype=I64), g.input(n)
    results = g("sum.dim_IntList", x, [1]), g("amax", y, [1]), g("neg", z), g("abs", x)
    runner = runner_for(g, *results, target={"subgroup": 0})
    for rows, others in ((9, 9), (1, 300), (70, 2)):
        check_calls(
            runner,
            lambda r, m=rows, n=others: [
                small(r, m, 700),
                r.integers(-(2**40), 2**40, (n, 900)),
                small(r, n),
            ],
            lambda x, y, z: [x.sum(1), y.max(1), -z, abs(x)],
        )
        assert runner.dispatches == 1


def test_equal_products_share_a_dispatch_and_one_stage(force_tile):
    tile = Tile(32, 32, 16, unroll=False)
    force_tile(tile)
    g = Sketch()
    x, a, b = g.input(40, 20), g.input(20, 36), g.input(20, 36)
    room = {"software": False, "max_workgroup_bytes": 16 * tile.vectors}
    runner = runner_for(g, g("mm", x, a), g("mm", x, b), target=room)
    check_calls(
        runner,
        lambda random: [small(random, 40, 20), small(random, 20, 36), small(random, 20, 36)],
        lambda x, a, b: [x @ a, x @ b],
    )
    assert runner.dispatches == 1


def test_each_part_reports_its_own_bad_index():
    g = Sketch()
    tables = [g.input(5, 4), g.input(7, 4)]
    runner = runner_for(g, *(g("embedding", table, g.input(3, dtype=I64)) for table in tables))
    first, second, good = np.arange(20.0, dtype="f"), np.arange(28.0, dtype="f"), np.array([4, 0, 2])
    tables = [first.reshape(5, 4), second.reshape(7, 4)]
    with pytest.raises(InputError, match=r"\b6\b.*\b5\b"):
        runner.run([*tables, good + 2, good])
    with pytest.raises(InputError, match=r"\b9\b.*\b7\b"):
        runner.run([*tables, good, np.array([0, 9, 1])])
    for result, table in zip(runner.run([*tables, good, good]), tables):
        np.testing.assert_array_equal(result, table[good])
    assert runner.dispatches == 1


def test_a_label_decides_nothing(kernels):
    g = Sketch()
    g.plan(g("neg", g.input(8)), g("abs", g.input(9)), g("cumsum", g.input(10), 0))
    light = [kernel for kernel in kernels if kernel.family]
    (scan,) = (kernel for kernel in kernels if not kernel.family)
    assert siblings.fit_together([replace(k, label=f"other {n}") for n, k in enumerate(light)])
    assert not siblings.fit_together([light[0], replace(scan, label=light[0].label)])


@pytest.mark.parametrize("subgroup", [0, 32], ids=["barriers", "shuffles"])
def test_threads_that_meet_keep_their_workgroup_size(subgroup, kernels):
    g = Sketch()
    sums, large = g("sum.dim_IntList", g.input(8, 32), [1]), g("neg", g.input(1 << 18))
    assert len(live(g.plan(sums, large, target=replace(GPU, subgroup=subgroup)))) == 2
    assert sorted(kernel.routine.threads for kernel in kernels) == [64, 256]
    assert len(live(g.plan(g("neg", g.input(8)), large))) == 1


def test_arrays_that_differ_must_all_fit_in_workgroup_memory(kernels):
    g = Sketch()
    results = g("sum.dim_IntList", g.input(2, 4096), [1]), g("amax", g.input(2, 4096, dtype=I64), [1])
    # 256 threads with a float32 each, and with an int64.
    for room, dispatches in ((3072, 1), (3071, 2)):
        assert len(live(g.plan(*results, target=replace(GPU, max_workgroup_bytes=room)))) == dispatches
