"""The engine's graphs. A model's step leaves its logits and its tokens in states, where the next work finds
them, so that work can be submitted before the host has seen a token."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.ir.sym import Size
from etwgpu.llm.engine.sequence import MAX_LOGPROBS

F32, I32, I64 = DType.float32, DType.int32, DType.int64


class Board(NamedTuple):
    """Those states, whose names start with `prefix`. With `has_groups`, `Constraint.group` is obeyed."""

    prefix: str
    sequences: int
    vocabulary: int
    has_groups: bool = False

    @property
    def words(self) -> int:
        """Of a bit for each token."""
        return -(-self.vocabulary // 32)


class _Writer(NodeWriter):
    """No file has a negative id, so these are free without a look at its nodes."""

    def __init__(self, board: Board) -> None:
        super().__init__(Graph())
        self.ids = itertools.count(-1, -1)
        self.graph = Graph(nodes=self.nodes)
        self.logits = self._state(f"{board.prefix}logits", F32, board.sequences, board.vocabulary)
        self.tokens = self._state(f"{board.prefix}tokens", I64, board.sequences)

    def input(self, name: str, dtype: DType, *shape: Size) -> Ref:
        self.graph.inputs.append(InputSpec(next(self.ids), name, TensorType(dtype, shape)))
        return Ref(self.graph.inputs[-1].id)

    def integer(self, name: str, size: Size) -> Ref:
        self.graph.inputs.append(InputSpec(next(self.ids), name, size))
        return Ref(self.graph.inputs[-1].id)

    def first_rows(self, state: Ref, count: Size) -> Ref:
        return self.add("aten.slice_copy.Tensor", state, 0, 0, count)

    def write(self, state: Ref, rows: Ref, count: Size) -> None:
        new = self.add("aten.slice_scatter.default", state, rows, 0, 0, count)
        self.graph.states = [replace(s, update=new) if s.id == state.id else s for s in self.graph.states]

    def draw(self, logits: Ref, temperatures: Ref, count: Size) -> None:
        tokens = self.add("etwgpu.draw.default", logits, temperatures, self.input("seeds", I64, count))
        self.write(self.tokens, tokens, count)
        self.graph.outputs = [tokens]

    def _state(self, name: str, dtype: DType, *shape: int) -> Ref:
        self.graph.states.append(StateSpec(next(self.ids), name, "", TensorType(dtype, shape)))
        return Ref(self.graph.states[-1].id)


def model_step(board: Board, model: Graph, tokens_at: int, kinds: Sequence[TensorType]) -> Graph:
    """The model, with inputs of these `kinds` and then temperatures and seeds. It gives the tokens drawn.

    A negative token is the complement of a row of the step before, and stands for the token drawn there.
    """
    writer = _Writer(board)
    count = kinds[tokens_at].shape[0]
    for position, (spec, kind) in enumerate(zip(model.inputs, kinds, strict=True)):
        value = writer.input(spec.name, kind.dtype, *kind.shape)
        if position == tokens_at:
            row = writer.add("aten.clamp.default", writer.add("aten.bitwise_not.default", value), 0)
            drawn = writer.add("aten.index.Tensor", writer.tokens, [row])
            value = writer.add("aten.where.self", writer.add("aten.lt.Scalar", value, 0), drawn, value)
        writer.nodes.append(Node("aten._to_copy.default", (value,), {"dtype": kind.dtype}, (spec.id,)))
    before = len(writer.nodes)
    # Some models give the logits of every position.
    by_position = writer.add("aten.view_copy.default", model.outputs[0], [count, -1, board.vocabulary])
    logits = writer.add("aten.select_copy.int", by_position, 1, -1)
    writer.write(writer.logits, logits, count)
    writer.draw(logits, writer.input("temperatures", F32, count), count)
    own = writer.graph
    return replace(
        model,
        inputs=own.inputs,
        states=model.states + own.states,
        nodes=own.nodes[:before] + model.nodes + own.nodes[before:],
        outputs=own.outputs,
    )


def sampler(board: Board) -> Graph:
    """Draws the tokens of the last step again, with all options."""
    writer = _Writer(board)
    count = sym.symbol("sequences", 1, board.sequences, 1)
    named = sym.symbol("named", 1, board.vocabulary, 64)
    adjusted = writer.add(
        "etwgpu.adjust_logits.default",
        writer.first_rows(writer.logits, count),
        writer.input("tokens", I32, count, named),
        writer.input("changes", F32, count, named, 2),
        writer.input("allowed", I32, count, board.words),
    )
    if board.has_groups:
        adjusted = writer.add("etwgpu.prefer_group.default", adjusted, writer.input("groups", I32, count, 1))
    limits = writer.input("limits", F32, count, 3)
    sorted_count = writer.integer("sorted_count", sym.symbol("sorted_count", 1, board.vocabulary, 50))
    temperatures = writer.input("temperatures", F32, count)
    truncated = writer.add("etwgpu.truncate_logits.default", adjusted, temperatures, limits, sorted_count)
    writer.draw(truncated, temperatures, count)
    return writer.graph


def scorer(board: Board) -> Graph:
    """The log probabilities of the last step's tokens, and those of the likeliest tokens with their ids."""
    writer = _Writer(board)
    count = sym.symbol("sequences", 1, board.sequences, 1)
    writer.integer("sequences", count)
    scores = writer.add("aten._log_softmax.default", writer.first_rows(writer.logits, count), 1, False)
    chosen = writer.add("aten.unsqueeze_copy.default", writer.first_rows(writer.tokens, count), 1)
    likeliest = next(writer.ids), next(writer.ids)
    writer.nodes.append(
        Node("aten.topk.default", (scores, min(MAX_LOGPROBS, board.vocabulary)), {}, likeliest)
    )
    writer.graph.outputs = [writer.add("aten.gather.default", scores, 1, chosen), *map(Ref, likeliest)]
    return writer.graph
