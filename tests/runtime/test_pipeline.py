import numpy as np
import pytest
import torch
from torch.export import Dim

import etwgpu

TABLE = torch.arange(12.0).reshape(6, 2)


@pytest.fixture(scope="module")
def program(export):
    def model(ids):
        return TABLE[ids].softmax(-1) * TABLE[ids]

    example = (torch.zeros(3, dtype=torch.int64),)
    with etwgpu.load(export(model, example, dynamic_shapes=[{0: Dim("n", max=5000)}]).buffer) as program:
        yield program


def expected(ids):
    return (TABLE[ids].softmax(-1) * TABLE[ids]).numpy()


def test_map_runs_one_batch_ahead_and_copies_each_before_taking_the_next(program):
    (executable,) = program.method().executables
    reused, sizes = np.zeros(700, np.int64), [1, 700, 2, 2, 65]

    def batches():
        for i, n in enumerate(sizes):
            reused[:] = i
            yield [reused[:n], (reused[:n],), {"ids": reused[:n]}][i % 3]

    before = executable.submits
    for i, result in enumerate(program.map(batches())):
        assert executable.submits - before == min(i + 2, len(sizes))
        np.testing.assert_allclose(result, expected([i] * sizes[i]), rtol=1e-5)
    assert i == 4 and list(program.map([])) == []


@pytest.mark.parametrize("bad", [np.zeros(2, "f"), np.array([0, 6])], ids=["on the host", "on the GPU"])
def test_map_raises_at_the_bad_batch_after_the_results_before_it(program, bad):
    results = program.map([np.array([1]), np.array([2]), bad, np.array([3])], on_device=True)
    for i in (1, 2):
        np.testing.assert_allclose(next(results).numpy(), expected([i]), rtol=1e-5)
    with pytest.raises(etwgpu.InputError):
        next(results)
    np.testing.assert_allclose(program(np.array([4])), expected([4]), rtol=1e-5)


def test_a_new_shape_compiles_nothing_and_a_repeated_one_is_not_resized(program):
    (executable,) = program.method().executables
    compiled, plan, resizes, submits = (
        program.device.compiled,
        executable.plan,
        executable.resizes,
        executable.submits,
    )
    for n in (4999, 4999, 7, 7, 7, 257):
        np.testing.assert_allclose(program(ids := np.arange(n) % 6), expected(ids), rtol=1e-5)
    assert program.device.compiled == compiled and executable.plan is plan
    assert (executable.resizes - resizes, executable.submits - submits) == (3, 6)
