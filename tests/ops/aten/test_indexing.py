import pytest
import torch
import torch.nn.functional as F

import etwgpu
from tests.ops.samples import distinct, integers


def test_negative_indices_count_from_the_end(check):
    def model(x, rows, columns):
        return (
            x[rows],
            x[:, columns],
            x[rows, columns],
            x[rows[:, None], columns],
            x.index_put((rows,), -x[:4]),
        )

    x, rows, columns = distinct(7, 5), torch.tensor([-1, -7, 3, -2]), torch.tensor([-5, 4, -1, -1])
    check(model, x, rows % 7, columns % 5, runs=[(x, rows, columns)], exact=True)


def test_gathers_at_live_sizes(check):
    def model(x, index):
        return x.gather(1, index), x.index_select(1, index[0]), F.embedding(index, x.T), (x > 9)[:, index[1]]

    runs = [(distinct(3, 11), torch.randint(11, (3, n))) for n in (4, 1, 65, 257)]
    check(model, *runs[0], dynamic=[[], [1]], runs=runs, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64], ids=str)
def test_repeated_indices_accumulate_or_the_last_wins(dtype, check):
    def model(x, index, values):
        reduced = [
            x.scatter_reduce(1, index, values, how, include_self=False) for how in ("amax", "amin", "mean")
        ]
        rows = (
            x.index_put((index[0] % 3,), values.T[:, :1], accumulate=True),
            x.index_add(1, index[0], values),
        )
        return (
            x.scatter(1, index, values),
            x.scatter(1, index, 3),
            x.scatter_add(1, index, values),
            reduced,
            rows,
        )

    scale = 2**31 - 1 if dtype is torch.int64 else 1
    x, values = integers(3, 11, dtype=dtype), integers(3, 40, dtype=dtype) * scale
    check(model, x, torch.randint(9, (3, 40)), values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
def test_narrow_values_are_set_in_whole_words_or_one_by_one(dtype, check):
    def model(x, rows, places, values):
        return x.index_put((rows,), values), x.flatten().index_put((places,), values.flatten())

    x, values = distinct(6, 8).to(dtype), (100 + distinct(2, 8)).to(dtype)
    in_words = torch.arange(16) + 8
    runs = [
        (x, torch.tensor([5, 0]), in_words, values),
        (x, torch.tensor([2, 2]), in_words + 1, values),
        (x, torch.tensor([-1, 3]), in_words.flip(0), values),
        (
            x,
            torch.tensor([1, 4]),
            torch.tensor([0, 1, 2, 3, 44, 45, 46, 47, 8, 9, 10, 12, 3, 5, 6, 7]),
            values,
        ),
    ]
    check(model, *runs[0], runs=runs, exact=True)


def test_thousands_of_threads_add_to_one_element(check):
    index = torch.randint(2, (3000,))
    check(lambda x, i: torch.zeros(2).index_add(0, i, x), integers(3000), index, exact=True)


@pytest.mark.parametrize("bad", [7, -8, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(bad, load_on_gpu):
    def model(x, a, b, c):
        return x[a], F.embedding(b, x), x.index_put((c,), x[:1])

    x, good = distinct(7, 5), torch.tensor([1, 6])
    program = load_on_gpu(model, x, good, good, good)
    for position in range(3):
        with pytest.raises(etwgpu.InputError, match=f"index {bad} is out of range"):
            program(x, *(torch.tensor([1, bad]) if n == position else good for n in range(3)))
    for index in (good, torch.tensor([3, 0]), good):
        call = x, index, index, index
        torch.testing.assert_close(program(*call), model(*call), rtol=0, atol=0)
    assert not program.stats.cpu_ops


def test_sizes_that_follow_from_masks(check):
    def model(x):
        mask = x > 1
        return (
            x[mask] * 2,
            mask.nonzero(),
            x.masked_scatter(mask, x.flip(0)),
            x[0].repeat_interleave(mask[0] + 1),
        )

    check(model, integers(3, 70), runs=[torch.zeros(3, 70), torch.full((3, 70), 2.0)], exact=True)


def test_embedding_bags(check):
    def model(weight, ids, offsets):
        return [F.embedding_bag(ids, weight, offsets, mode=mode) for mode in ("sum", "mean", "max")]

    check(model, integers(9, 5), torch.randint(9, (12,)), torch.tensor([0, 3, 3, 8]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_last_offset_before_the_end_of_the_ids(mode, check):
    bags = torch.nn.EmbeddingBag(10, 5, mode=mode, include_last_offset=True)
    check(bags, torch.tensor([1, 2, 4, 5, 4, 3, 2, 9]), torch.tensor([0, 3, 5]))
