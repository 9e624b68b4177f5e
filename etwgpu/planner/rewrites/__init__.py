"""Optimizations of the tensor IR. Each takes a `TensorGraph` and gives one with the same results."""

from collections.abc import Callable

from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.planner.rewrites.attention import recover_attention
from etwgpu.planner.rewrites.few_rows import fold_norms, pair_columns, split_halves
from etwgpu.planner.rewrites.gathers import gather_in_place
from etwgpu.planner.rewrites.hidden_keys import skip_hidden_keys
from etwgpu.planner.rewrites.integer_products import multiply_integers
from etwgpu.planner.rewrites.long_rows import split_long_rows
from etwgpu.planner.rewrites.state_views import write_through_views
from etwgpu.planner.rewrites.used_rows import compute_used_rows

REWRITES: tuple[Callable[[TensorGraph], TensorGraph], ...] = (
    multiply_integers,
    recover_attention,
    skip_hidden_keys,
    compute_used_rows,
    gather_in_place,
    split_halves,
    pair_columns,
    fold_norms,
    split_long_rows,
    write_through_views,
)
