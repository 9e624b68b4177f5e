"""Recurrent layers. One product takes the inputs of all steps, and a `Recurrence` does the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Recurrence
from etwgpu.ir.promotion import F32
from etwgpu.ir.tensor import Tensor, build, full
from etwgpu.ops.aten.views import cat, select, stack
from etwgpu.ops.blocks.reduce import matmul
from etwgpu.ops.registry import lowers


class _Cell(NamedTuple):
    """`update` gives the new states, from each gate's input part, its hidden part, and the old states."""

    gates: int
    states: int
    update: Callable[[Sequence[Expr], Sequence[Expr], Sequence[Expr]], list[Expr]]


def _lstm(given: Sequence[Expr], hidden: Sequence[Expr], states: Sequence[Expr]) -> list[Expr]:
    enter, forget, candidate, leave = (a + b for a, b in zip(given, hidden))
    cell = forget.call("sigmoid") * states[1] + enter.call("sigmoid") * candidate.call("tanh")
    return [leave.call("sigmoid") * cell.call("tanh"), cell]


def _gru(given: Sequence[Expr], hidden: Sequence[Expr], states: Sequence[Expr]) -> list[Expr]:
    reset, keep = ((given[n] + hidden[n]).call("sigmoid") for n in range(2))
    candidate = (given[2] + reset * hidden[2]).call("tanh")
    return [(states[0] - candidate) * keep + candidate]


_CELLS = {
    "lstm": _Cell(4, 2, _lstm),
    "gru": _Cell(3, 1, _gru),
    "rnn_tanh": _Cell(1, 1, lambda given, hidden, _: [(given[0] + hidden[0]).call("tanh")]),
    "rnn_relu": _Cell(1, 1, lambda given, hidden, _: [(given[0] + hidden[0]).call("max", 0.0)]),
}


def _layers(
    cell: _Cell,
    x: Tensor,
    hx: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """Limit: no packed sequences. One workgroup runs a sequence, which is slow above 512 units."""
    if dropout and train:
        raise Unsupported("a recurrent layer with dropout must be in eval mode")
    first = [hx] if isinstance(hx, Tensor) else hx
    directions = 2 if bidirectional else 1
    count = len(params) // (num_layers * directions)
    dtype = x.dtype
    x = x if batch_first else x.transpose(0, 1)
    finals = []
    for layer in range(num_layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            own = [weight.widen() for weight in params[number * count : (number + 1) * count]]
            states = [select(state, 0, number).widen() for state in first]
            output, last = _run(cell, x.widen(), states, own, has_biases, is_reversed=direction == 1)
            outputs.append(output)
            finals.append(last)
        x = cat(outputs, 2).to(dtype)
    return [x if batch_first else x.transpose(0, 1), *(stack(states).to(dtype) for states in zip(*finals))]


def _run(
    cell: _Cell, x: Tensor, states: list[Tensor], params: list[Tensor], has_biases: bool, is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its output for `[batch, steps, features]`, and its last states."""
    for_input, for_hidden, *rest = params
    batch, steps, _ = x.shape
    units = for_input.shape[0] // cell.gates
    shapes.same(for_hidden.shape[0], cell.gates * units, "the rows of a recurrent layer's weights")
    input_bias, hidden_bias = rest[:2] if has_biases else [full([cell.gates * units], 0, F32)] * 2
    projection = rest[-1] if len(rest) % 2 else None

    def in_turn(sequence: Tensor) -> Tensor:
        return sequence.reindex(1, steps, lambda t: steps - 1 - t) if is_reversed else sequence

    given = in_turn(matmul(x, for_input.transpose()) + input_bias)
    hidden = hidden_bias.expand(*given.shape)
    if projection is not None:
        # The state is kept from before its projection. The first has no such form, so it enters as a term.
        start = matmul(states[0], for_hidden.transpose())
        bias = hidden
        hidden = build(
            given.shape, lambda b, t, n: bias.at(b, t, n) + expr.select(t < 1, start.at(b, n), 0.0)
        )
        states = [full((batch, units), 0, F32), *states[1:]]
        for_hidden = matmul(for_hidden, projection)
    terms = tuple(part.narrow(2, n * units, units) for part in (given, hidden) for n in range(cell.gates))
    initial = stack(states, 1).expand(batch, cell.states, units)
    weights = for_hidden.reshape(cell.gates, units, units)
    history = Recurrence(initial, weights, terms, _formulas(cell))
    output = in_turn(select(history, 2, 0).narrow(1, 1, steps))
    last = [select(select(history, 1, -1), 1, n) for n in range(cell.states)]
    if projection is not None:
        output, last[0] = (matmul(state, projection.transpose()) for state in (output, last[0]))
    return output, last


def _formulas(cell: _Cell) -> tuple[Expr, ...]:
    parameters = (expr.parameter(n, F32) for n in range(3 * cell.gates + cell.states))
    products, states, given, biases = (
        [next(parameters) for _ in range(count)]
        for count in (cell.gates, cell.states, cell.gates, cell.gates)
    )
    return tuple(cell.update(given, [a + b for a, b in zip(products, biases)], states))


for _name, _cell in _CELLS.items():
    lowers(f"aten.{_name}.input", whole=True)(partial(_layers, _cell))
