from operator import attrgetter

import numpy as np
import pytest

from etwgpu.errors import InputError
from etwgpu.ir import sym
from etwgpu.shaders.kernels.matmul import gemv
from tests.graphs import Sketch
from tests.shaders.running import check_calls, int4_weight, runner_for, small

DEPTH, COLUMNS = 4128, 24


def int4_layer():
    g = Sketch()
    weight, values = int4_weight(g, np.random.default_rng(1), COLUMNS, DEPTH)
    return g, g("linear", g.input(1, DEPTH), weight), values


@pytest.mark.parametrize(
    "kind", [attrgetter("width", "runs"), pytest.param(str, marks=pytest.mark.slow)], ids=["shapes", "all"]
)
def test_each_way_to_cut_a_row_times_int4_weights(kind, kernels):
    g, result, weight = int4_layer()
    plan = runner_for(g, result).plan
    ((problem, count),) = plan.problems.items()
    candidates = kernels[0].choices[0].candidates
    positions = {kind(config): n for n, config in enumerate(candidates)}.values()
    assert len(candidates) == count and len(positions) >= 7
    for position in positions:
        kernels.clear()
        runner = runner_for(g, result, choices=((problem, position),))
        check_calls(runner, lambda random: [small(random, 1, DEPTH)], lambda x: [x @ weight.T])
        assert kernels.taken(runner) == {candidates[position]}
    # Only 4-bit weights come in runs of 32.
    assert {config.run for config in candidates} == {32}


def test_a_choice_that_is_out_of_range_is_refused():
    g, result, _ = int4_layer()
    ((problem, count),) = g.plan(result).problems.items()
    g.plan(result, choices=((problem, count - 1),))
    for position in (count, -1):
        with pytest.raises(InputError, match=f"candidates 0 to {count - 1}, but got {position}"):
            g.plan(result, choices=((problem, position),))


def test_problems_with_other_candidates_have_other_keys():
    """Nothing is known to divide a dynamic count of columns, though it is typically the same."""
    problems = {}
    for columns in (COLUMNS, sym.symbol("n", 2, None, COLUMNS)):
        g = Sketch()
        problems |= g.plan(g("linear", g.input(1, DEPTH), g.input(columns, DEPTH))).problems
    assert len(set(problems.values())) == 2


@pytest.mark.parametrize("rows", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_few_rows_expand_the_weights_together(rows, monkeypatch):
    monkeypatch.setenv("ETWGPU_DRIVER", "wgpu")
    monkeypatch.setattr(gemv, "ROWS_TOGETHER", (rows,))
    g, random = Sketch(), np.random.default_rng(0)
    weight, values = int4_weight(g, random, 36, 352)
    runner = runner_for(g, g("relu", g("linear", g.input(sym.symbol("rows", 1, 16, 8), 352), weight)))
    for count in (16, 1, 3, 5, 13):
        x = small(random, count, 352)
        np.testing.assert_array_equal(*runner.run([x]), np.maximum(x @ values.T, 0))
    assert [step.label.partition(" ")[2].partition(" ")[2] for step in runner.plan.steps] == [f"{rows} rows"]
