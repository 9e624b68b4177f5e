"""Large results that are memory which the GPU writes."""

import gc

import numpy as np
import pytest

from etwgpu.runtime.player import loans
from etwgpu.runtime.player.player import Player
from etwgpu.runtime.player.weights import WeightStore
from tests.runtime import plans
from tests.runtime.gpu.processes import in_a_process, linux_only

COUNT = loans.LEAST_BYTES // 4 + 3


@pytest.fixture
def player(dawn_device):
    return Player(plans.chain(2), WeightStore(dawn_device, {}.__getitem__))


def call(player, value, count=COUNT):
    return player.start([np.full(count, value, "f")], {"n": count}).result()[0]


def can_share(device):
    return device.driver.shared(1) is not None


def test_a_block_is_used_again_only_when_no_view_of_it_is_left(player, dawn_device):
    call(player, 0)
    result = call(player, 1)
    address = result.ctypes.data
    assert result.flags.writeable and result.flags.owndata != can_share(dawn_device)
    view = result[5:9].reshape(2, 2).T
    del result
    for value in range(2, 5):
        assert (call(player, value) == value + 2).all()
    assert (view == 3).all()
    del view
    assert call(player, 5).ctypes.data == address or not can_share(dawn_device)


def test_results_that_are_all_kept_take_few_blocks_and_outlast_the_player(player, dawn_device):
    results = [call(player, value) for value in range(loans.MAX_BLOCKS + 4)]
    lent = sum(not result.flags.owndata for result in results)
    assert lent == (loans.MAX_BLOCKS if can_share(dawn_device) else 0)
    player.close()
    dawn_device.driver.finish()
    gc.collect()
    assert all((result == value + 2).all() for value, result in enumerate(results))


def test_calls_in_flight_dropped_or_at_other_sizes(player):
    for count in (COUNT, COUNT + 1000, 5, 3 * COUNT, COUNT):
        pending = [player.start([np.full(count, value, "f")], {"n": count}) for value in range(4)]
        del pending[2]
        pending.append(player.start([np.full(count, 9, "f")], {"n": count}))
        for value, each in zip((0, 1, 3, 9), pending, strict=True):
            np.testing.assert_array_equal(each.result()[0], np.full(count, value + 2))


def test_the_memory_goes_back_with_the_last_result(player, dawn_device):
    driver = dawn_device.driver
    gc.collect()
    driver.finish()
    before = len(driver._shared)
    results = [call(player, value) for value in range(3)]
    player.close()
    del results
    driver.finish()
    assert len(driver._shared) == before


@linux_only
@pytest.mark.usefixtures("dawn_device")
def test_a_forked_child_and_its_parent_each_keep_their_own_result():
    script = f"""
    program = load(plans.chain(2))
    run = lambda value: program.run([np.full({COUNT}, value, "f")])[0]
    run(0)
    result = run(1)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(0 if (result == 3).all() else 1)
    result[:] = 0
    del result
    for value in range(4, 8):
        assert (run(value) == value + 2).all()
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    """
    in_a_process(script, ETWGPU_DRIVER="dawn")
