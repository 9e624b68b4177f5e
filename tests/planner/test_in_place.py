"""States change in place, and a call leaves nothing else behind. These tests need no torch."""

import numpy as np
import pytest

from etwgpu import InputError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.planner import dataflow, in_place
from etwgpu.planner.verify import UnsoundPlan
from tests.graphs import I64, Sketch, live, memory

# 256 MiB, in rows of 2 KiB.
CACHE = (2, 65536, 512)
ROW = 2048


def write(g, x, dim, *shape):
    return g("index_copy", x, dim, g.input(1, dtype=I64), g.input(*shape))


def two_writes(g, cache):
    return write(g, write(g, cache, 1, 2, 1, 512), 1, 2, 1, 512)


def through_a_reshape(g, cache):
    return g("view_copy", write(g, g("view_copy", cache, [-1, 512]), 0, 1, 512), list(CACHE))


def through_a_permute(g, cache):
    return g("permute_copy", write(g, g("permute_copy", cache, [1, 0, 2]), 0, 1, 2, 512), [1, 0, 2])


def through_selects(g, cache):
    for half in range(2):
        cache = g("select_scatter", cache, write(g, g("select_copy.int", cache, 0, half), 0, 1, 512), 0, half)
    return cache


def through_a_decomposed_select(g, cache):
    new = g("unsqueeze_copy", write(g, g("select_copy.int", cache, 0, 1), 0, 1, 512), 0)
    mask = g("view_copy", g("eq.Scalar", g("arange", 2), 1), [2, 1, 1])
    return g("where.self", mask, g("expand_copy", new, list(CACHE)), cache)


def into_a_slice_of_a_select(g, cache):
    at = g.integer(0, 65535)
    half = g(
        "slice_scatter", g("select_copy.int", cache, 0, 1), g.input(1, 512), 0, at, g.operator("add", at, 1)
    )
    return g("select_scatter", cache, half, 0, 1)


def from_an_old_row(g, cache):
    return g("index_copy", cache, 1, g.input(1, dtype=I64), g("slice_copy.Tensor", cache, 1, -1))


WRITES = [
    *(two_writes, through_a_reshape, through_a_permute, through_selects),
    *(through_a_decomposed_select, into_a_slice_of_a_select, from_an_old_row),
]


@pytest.mark.parametrize("undo", ["faults", "always"])
@pytest.mark.parametrize("change", WRITES)
def test_writing_rows_of_a_large_state_takes_a_few_rows(change, undo):
    g = Sketch()
    cache = g.state(*CACHE)
    g.update(cache, new := change(g, cache))
    first_rows = [g("slice_copy.Tensor", x, 1, 0, 1) for x in (cache, new)]
    plan = g.plan(g("sub.Tensor", *first_rows), undo=undo)
    assert memory(plan) < 20 * ROW and not plan.copied_states
    assert max(sym.typical(step.groups) for step in live(plan)) <= 16


def test_an_elementwise_update_takes_no_memory():
    g = Sketch()
    hidden = g.state(*CACHE)
    g.update(hidden, new := g("add.Tensor", g("mul.Scalar", hidden, 0.9), g.input(512)))
    plan = g.plan(g("sum.dim_IntList", new, [0, 2]))
    assert memory(plan) < 200 * ROW and not plan.copied_states


@pytest.mark.parametrize("needs_both", ["sub.Tensor", "flip"])
def test_a_state_whose_old_value_is_still_needed_is_named_as_copied(needs_both):
    g = Sketch()
    state = g.state(8, 512)
    if needs_both == "flip":
        g.update(state, result := g("flip", state, [0]))
    else:
        g.update(state, new := write(g, state, 0, 1, 512))
        result = g("sub.Tensor", new, state)
    assert g.plan(result).copied_states == ["state0"]


def test_states_swap_and_shift():
    g = Sketch()
    a, b, line = (g.state(initial=np.arange(n, n + 4, dtype=np.float32)) for n in (0, 10, 20))
    g.update(a, b)
    g.update(b, a)
    g.update(line, g("cat", [g("slice_copy.Tensor", line, 0, 1), g.input(1)]))
    run = g.load(a, b, line)
    seen = [np.stack(run(np.float32([n])))[:, 3].tolist() for n in range(3)]
    assert seen == [[3, 13, 23], [13, 3, 0], [3, 13, 1]]


def scattered(g):
    """Into zeros, a weight, and a table that is made from a weight."""
    index, values, weight = g.input(3, dtype=I64), g.input(3), g.constant(np.arange(4, dtype=np.float32))
    table = g("index_add", g("zeros", [4]), 0, g("arange", 4), weight)
    return [g("index_add", base, 0, index, values) for base in (g("zeros", [4]), weight, table)]


def test_a_scatter_into_a_constant_starts_from_it_at_each_call():
    g = Sketch()
    run = g.load(*scattered(g))
    for index in ([0, 0, 2], [1, 3, 3], [0, 0, 2]):
        sums = np.bincount(index, [1, 2, 4], minlength=4)
        np.testing.assert_array_equal(run(index, np.float32([1, 2, 4])), [sums, *[sums + np.arange(4)] * 2])


def test_a_plan_that_would_write_what_the_load_fills_is_caught(monkeypatch):
    def never_anew(flow):
        return {x for x in flow.tensors if x in flow.writes.overwrites.values() and not x.operands}

    monkeypatch.setattr(dataflow.Flow, "_constants", never_anew)
    g = Sketch()
    with pytest.raises(UnsoundPlan, match="filled at load"):
        g.plan(scattered(g)[0])


def test_a_plan_that_would_read_an_earlier_calls_scratch_is_caught(monkeypatch):
    overwrites = in_place._overwrites

    def without_a_copy(*args):
        return {new: type(old)((0,), old.body, (0,)) for new, old in overwrites(*args).items()}

    monkeypatch.setattr(in_place, "_overwrites", without_a_copy)
    g = Sketch()
    with pytest.raises(UnsoundPlan, match="has not written"):
        g.plan(scattered(g)[0])


@pytest.mark.parametrize("from_state", [False, True], ids=["checked first", "with a journal"])
def test_a_bad_index_leaves_every_state_as_it_was(from_state):
    g = Sketch()
    rows, calls = g.state(4, 2, dtype=DType.float16), g.state(dtype=I64)
    at, tokens = g.input(2, dtype=I64), g.input(2, dtype=I64)
    g.update(rows, new_rows := g("index_copy", rows, 0, at, g.input(2, 2, dtype=DType.float16)))
    g.update(calls, new_calls := g("add.Scalar", calls, 1))
    tokens = g("mul.Tensor", tokens, new_calls) if from_state else tokens
    results = new_rows, new_calls, g("embedding", new_rows, tokens)
    assert bool(g.plan(*results).undo) == from_state
    run, ones = g.load(*results), np.ones((2, 2), np.float16)
    run([0, 1], [0, 0], ones)
    for at, tokens in (([1, 9], [0, 0]), ([1, 2], [0, 9]), ([-1, 2], [0, 0])):
        with pytest.raises(InputError, match="out of range"):
            run(at, tokens, ones * 5)
    rows, calls, _ = run([0, 0], [0, 0], ones * 2)
    assert rows[:, 0].tolist() == [2, 1, 0, 0] and calls == 2
