from dataclasses import replace

import pytest
import torch

from etwgpu.runtime.graphs import tuner
from etwgpu.shaders.kernels.matmul import tiles

GOOD, OTHER = tiles.Tile(32, 32, 16, unroll=False), tiles.Tile(16, 32, 16, unroll=False)


class Summing(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 48)
        self.register_buffer("total", torch.ones(40, 48))

    def forward(self, x):
        return self.total.add_(super().forward(x)) * 1


@pytest.fixture
def race(export, etwgpu_load, monkeypatch, tmp_path):
    """Loads with these candidates, of which each later one seems faster. Gives the kernels of the result."""
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    monkeypatch.setattr("etwgpu.runtime.plan_cache.WORTH_SECONDS", 1e9)
    model, x, timed, times = Summing().requires_grad_(False), torch.randn(40, 64), [], tuner._times
    file, expected = export(model, x).buffer, model(x)

    def biased(*args):
        timed.append(args)
        return {problem: 0.5 ** len(timed) for problem in times(*args)}

    def race(*candidates):
        monkeypatch.setattr(tiles, "candidates", lambda *_: dict.fromkeys(candidates, 1.0))
        program = etwgpu_load(file, tune=True)
        torch.testing.assert_close(program(x), expected)
        return " ".join(step.label for step in program.method().sole_executable.plan.steps), len(timed)

    monkeypatch.setattr(tuner, "_times", biased)
    return race


def test_the_fastest_wins_once_for_an_adapter_and_leaves_the_state_alone(race, tmp_path):
    for _ in range(2):
        kernels, trials = race(GOOD, OTHER)
        assert str(OTHER) in kernels and trials == 2
    next((tmp_path / "tuning").iterdir()).write_text("[damaged")
    assert race(GOOD, OTHER)[1] == 4


def test_a_wrong_candidate_cannot_win(race):
    # Five slices cannot share four groups of terms, so this tile sums one too many.
    kernels, trials = race(GOOD, replace(OTHER, slices=5))
    assert str(GOOD) in kernels and trials == 1
