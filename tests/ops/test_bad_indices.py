"""No index from data or from a file leaves its buffer, where nothing but etwgpu checks bounds."""

import numpy as np
import pytest

from etwgpu.errors import InputError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.tensor import build
from etwgpu.ops import registry
from tests.graphs import I64, Sketch

pytestmark = pytest.mark.usefixtures("each_driver")

FAR = [2**28, -(2**28), 2**31, 2**32 + 1, -(2**63)]
# Each gets a tensor of 6 by 4, two positions, and two rows.
INDEXED = {
    "index": lambda g, x, at, rows: g("index.Tensor", x, [None, at]),
    "index_select": lambda g, x, at, rows: g("index_select", x, 0, at),
    "embedding": lambda g, x, at, rows: g("embedding", x, at),
    "gather": lambda g, x, at, rows: g("gather", x, 0, g("view_copy", at, [2, 1])),
    "gather into a product": lambda g, x, at, rows: g(
        "mm", g("embedding", x, at), g("permute_copy", rows, [1, 0])
    ),
    "index_put": lambda g, x, at, rows: g("index_put", x, [at], rows),
    "index_add": lambda g, x, at, rows: g("index_add", x, 0, at, rows),
    "index_copy": lambda g, x, at, rows: g("index_copy", x, 0, at, rows),
    "scatter": lambda g, x, at, rows: g("scatter.src", x, 0, g("view_copy", at, [2, 1]), rows),
    "scatter_reduce": lambda g, x, at, rows: g(
        "scatter_reduce.two", x, 0, g("view_copy", at, [2, 1]), rows, "amax"
    ),
    "put": lambda g, x, at, rows: g("put", x, at, g("select_copy.int", rows, 1, 0), True),
    "embedding_bag": lambda g, x, at, rows: g("_embedding_bag", x, at, g.constant(np.int64([0, 1]))),
    "bag offsets": lambda g, x, at, rows: g("_embedding_bag", x, g.constant(np.int64([5, 2, 3])), at),
    "select at an item": lambda g, x, at, rows: g(
        "select_copy.int", x, 0, g("_local_scalar_dense", g("select_copy.int", at, 0, 1))
    ),
}


@pytest.mark.parametrize("op", INDEXED)
def test_a_position_far_outside_is_an_error_and_the_next_call_is_right(op):
    g = Sketch()
    run = g.load(INDEXED[op](g, g.input(6, 4), g.input(2, dtype=I64), g.input(2, 4)))
    x, rows = np.arange(24, dtype="f").reshape(6, 4), -np.arange(8, dtype="f").reshape(2, 4)
    (before,) = run(x, [0, 3], rows)
    for far in FAR:
        with pytest.raises(InputError, match=str(far)):
            run(x, [0, far], rows)
    np.testing.assert_array_equal(run(x, [0, 3], rows)[0], before)


@pytest.mark.parametrize("most", [1, None], ids=["one row at most", "any length"])
@pytest.mark.parametrize("op", ["embedding", "index_put", "index_add"])
def test_a_tensor_that_turns_out_empty_has_no_row_zero(op, most):
    """The rows are a view of what follows the first three, so row zero would be past the buffer's end."""
    g = Sketch()
    whole = g.input(3, 4096)
    x = g("slice_copy.Tensor", whole, 0, 3 - g.graph.inputs[g.integer(0, most).id].type, None)
    run = g.load(INDEXED[op](g, x, g.input(2, dtype=I64), g.input(2, 4096)))
    x, rows = np.ones((3, 4096), "f"), np.ones((2, 4096), "f")
    with pytest.raises(InputError, match="index 0 is out of range"):
        run(x, 0, [0, 0], rows)
    assert (run(x, 1, [0, 0], rows)[0] == (3 if op == "index_add" else 1)).all()


@pytest.mark.parametrize("padding", [0, 1, 2], ids=["zeros", "border", "reflection"])
def test_a_grid_of_wild_floats_spoils_only_its_own_samples(padding):
    g = Sketch()
    run = g.load(g("grid_sampler_2d", g.input(1, 1, 3, 3), g.input(1, 1, 7, 2), 0, padding, True))
    places = np.float32([0, np.nan, np.inf, -np.inf, 3e38, -1e10, 2**31])
    (samples,) = run(np.arange(9, dtype="f").reshape(1, 1, 3, 3), places.repeat(2).reshape(1, 1, 7, 2))
    assert samples[0, 0, 0, 0] == 4


def shifted(x, by):
    return build(x.shape, lambda i: x.at(i + by))


def test_a_lowering_that_would_read_outside_is_refused_or_its_call_is(monkeypatch):
    monkeypatch.setitem(registry.LOWERINGS, "test.shifted.default", shifted)
    g = Sketch()
    with pytest.raises(Unsupported, match="test.shifted.* element 4 of a dimension of size 4"):
        g.plan(g("test.shifted.default", g.input(4), 1))
    g = Sketch()
    run = g.load(g("test.shifted.default", g.input(sym.symbol("n", 0, 9)), g.integer()))
    for by, reached in ((-1, -1), (2**20, 2**20)):
        with pytest.raises(InputError, match=f"element {reached} of a dimension of size 4"):
            run(np.ones(4, "f"), by)
    assert run(np.ones(4, "f"), 0)[0].tolist() == [1] * 4
    assert run(np.ones(0, "f"), 5)[0].size == 0
