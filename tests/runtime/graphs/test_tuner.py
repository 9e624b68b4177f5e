import json
from dataclasses import replace

import pytest
import torch

from etwgpu.ir.dtype import DType
from etwgpu.runtime.graphs import tuner
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.matmul import accumulators, tiles

GOOD, OTHER = tiles.Tile(32, 32, 16, unroll=False), tiles.Tile(16, 32, 16, unroll=False)
TIMES = tuner._times


class Summing(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 48)
        self.register_buffer("total", torch.ones(40, 48))

    def forward(self, x):
        return self.total.add_(super().forward(x)) * 1


@pytest.fixture
def race(export, etwgpu_load, monkeypatch, tmp_path):
    """Loads with these tiles, each seeming faster than the last. Gives those taken, and the trials so far."""
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    # Only plans that are made anew show their choices.
    monkeypatch.setattr("etwgpu.runtime.plan_cache.save", lambda *_: None)
    model, x, timed, times = Summing().requires_grad_(False), torch.randn(40, 64), [], tuner._times
    file, expected = export(model, x).buffer, model(x)

    taken, choose = {}, Job.choose

    def biased(*args):
        timed.append(args)
        return {problem: 0.5 ** len(timed) for problem in times(*args)}

    def choosing(*args):
        choice = choose(*args)
        taken[choice.problem] = choice.taken
        return choice

    def race(*candidates):
        monkeypatch.setattr(tiles, "candidates", lambda *_: dict.fromkeys(candidates, 1.0))
        program = etwgpu_load(file, tune=True)
        torch.testing.assert_close(program(x), expected)
        problems = {step.problem for step in program.method().sole_executable.plan.steps}
        return {taken[problem] for problem in problems if problem}, len(timed)

    monkeypatch.setattr(tuner, "_times", biased)
    monkeypatch.setattr(Job, "choose", choosing)
    return race


def test_the_fastest_wins_once_for_an_adapter_and_leaves_the_state_alone(race, tmp_path):
    for _ in range(2):
        assert race(GOOD, OTHER) == ({OTHER}, 2)
    (file,) = (tmp_path / "tuning").iterdir()
    file.write_text(json.dumps(dict.fromkeys(json.loads(file.read_text()), 2)))
    assert race(GOOD, OTHER) == ({OTHER}, 4)
    file.write_text("[damaged")
    assert race(GOOD, OTHER) == ({OTHER}, 6)


def test_a_wrong_candidate_cannot_win(race, monkeypatch):
    class Doubling(accumulators.Floats):
        """Takes each term twice in the other tile."""

        def add_product(self, a, b):
            for _ in range(2 if self.tile == OTHER else 1):
                super().add_product(a, b)

    monkeypatch.setitem(accumulators.ACCUMULATORS, DType.float32, Doubling)
    assert race(GOOD, OTHER) == ({GOOD}, 1)


@pytest.mark.parametrize("silent", [GOOD, OTHER])
def test_a_time_of_zero_never_wins_and_never_loses(race, monkeypatch, silent):
    """`race` gives each trial a time of its own, so this takes the real ones."""
    monkeypatch.setattr(tuner, "_times", TIMES)
    profile, trials = GraphRunner.profile, []

    def by_a_faulty_clock(runner, inputs):
        trials.append(runner)
        is_silent = [GOOD, OTHER][len(set(trials)) - 1] == silent
        return [replace(timing, seconds=0.0 if is_silent else 1.0) for timing in profile(runner, inputs)]

    monkeypatch.setattr(GraphRunner, "profile", by_a_faulty_clock)
    assert race(GOOD, OTHER)[0] == {GOOD}
