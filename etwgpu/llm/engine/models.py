"""The two forms of a language model's file, and what each needs for a step."""

import abc
import itertools
import math
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, StateSpec, TensorType
from etwgpu.llm import layout
from etwgpu.llm.engine import graphs
from etwgpu.llm.engine.caches import Cache, PagedCache, SingleCache
from etwgpu.llm.engine.scheduler import Limits, Step
from etwgpu.llm.engine.sequence import Sequence, Source
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.program import Program
from etwgpu.serialization.checks import nbytes

Array: TypeAlias = NDArray[Any]

# Fewer tokens of a prompt go one at a time, so the plan for prompts needs no kernels for few rows.
LEAST_CHUNK = 5
# Keys are padded to a multiple of this, so that a step's sizes seldom change.
KEY_BUCKET = 256
_USUAL_BATCH = 8
_SUFFIXES = ("", layout.LONG)
# Each engine of a program has states of its own.
_numbers: weakref.WeakKeyDictionary[Program, Iterator[int]] = weakref.WeakKeyDictionary()


def model_of(program: Program, sequences: int, cache_bytes: int) -> "Model":
    context = _context(program)
    has_long = layout.SHORT_CONTEXT in program.method_names
    short_context = int(program.method(layout.SHORT_CONTEXT)()) if has_long else context
    if all(layout.STEP + suffix in program.method_names for suffix in _SUFFIXES[: 1 + has_long]):
        return PagedModel(program, context, short_context, sequences, cache_bytes)
    return SingleModel(program, context, short_context)


class Model(abc.ABC):
    cache: Cache
    # What each input of a step without pictures holds.
    input_roles: list[str]
    # What it has run so far.
    runners: dict[Hashable, GraphRunner]

    def __init__(self, program: Program, limits: Limits) -> None:
        self.program = program
        self.limits = limits
        code = program.method().code
        number = next(_numbers.setdefault(program, itertools.count()))
        vocabulary = code.slots[code.outputs[-1]].type.shape[-1]
        self.board = graphs.Board(
            f"engine{number}.", limits.sequences, vocabulary, has_groups=layout.ENCODE in program.method_names
        )
        self.runners = {}
        self._encoder: GraphRunner | None = None
        # The rows of the encoder's states, by the digests of what they hold. The least recent comes first.
        self._source_rows: OrderedDict[bytes, int] = OrderedDict()

    def is_ready_for(self, step: Step) -> bool:
        return self._variant(step) in self.runners

    def runner(self, step: Step) -> GraphRunner:
        if (variant := self._variant(step)) not in self.runners:
            if layout.ENCODE in self.program.method_names and not self._encoder:
                self._encoder = self._prepared(self.encoder_graph())
            self.runners[variant] = self._prepared(self.graph(step))
        return self.runners[variant]

    def encoder_graph(self) -> Graph:
        return self._with_own_states(_graph_of(self.program, layout.ENCODE))

    def forget(self) -> None:
        """The states may have been lost."""
        self._source_rows.clear()

    def _prepared(self, graph: Graph) -> GraphRunner:
        runner = self.program.extra_executable(graph)
        runner.prepare()
        return runner

    def _source_row(self, source: Source) -> int:
        """Submits the encoder, unless a row still holds its work. There is a row for each of a step."""
        rows = self._source_rows
        if source.digest not in rows:
            assert self._encoder
            row = len(rows) if len(rows) < self.limits.sequences else rows.popitem(last=False)[1]
            self._encoder.start([*source.inputs, np.array([row], np.int64)])
            rows[source.digest] = row
        rows.move_to_end(source.digest)
        return rows[source.digest]

    def _with_own_states(self, graph: Graph) -> Graph:
        return graph

    @abc.abstractmethod
    def inputs(self, step: Step) -> list[Array]:
        """The model's own. This first runs any encoder that they need."""

    @abc.abstractmethod
    def _variant(self, step: Step) -> Hashable:
        """Equal for the steps that one graph serves."""

    @abc.abstractmethod
    def graph(self, step: Step) -> Graph: ...


class SingleModel(Model):
    """A `forward(tokens, positions)` that returns logits and keeps its cache in buffers.

    Positions come from here. So a row of the cache past the known tokens is never read before it is
    written again, and a step that was submitted in vain does no harm.
    """

    def __init__(self, program: Program, context: int, short_context: int) -> None:
        graph = program.method().sole_executable.graph
        self._kinds = _tensor_types(graph)
        self._tokens_at = 0 if len(self._kinds[0].shape) == 2 else 1
        self.input_roles = ["start" if self._kinds[1 - self._tokens_at].shape == (1,) else "range"]
        self.input_roles.insert(self._tokens_at, "tokens")
        length = self._kinds[self._tokens_at].shape[1]
        if sym.low(length) > 1:
            raise Unsupported(
                f"This file takes at least {sym.low(length)} tokens a call; export it to take one."
            )
        super().__init__(
            program, Limits(context, short_context, 1, 1, min(sym.high(length), layout.MAX_CHUNK))
        )
        self.cache = SingleCache(context, rewinds=not any(map(_is_recurrent, graph.states)))

    def inputs(self, step: Step) -> list[Array]:
        (sequence,) = step.sequences
        if sequence.source:
            self._source_row(sequence.source)
        tokens, positions = self._kinds[self._tokens_at], self._kinds[1 - self._tokens_at]
        count = 1 if "start" in self.input_roles else step.length
        inputs: list[Array] = [np.arange(sequence.fed, sequence.fed + count, dtype=positions.dtype.numpy)]
        inputs.insert(self._tokens_at, np.array([_tokens(sequence, step.length)], tokens.dtype.numpy))
        return inputs

    def _variant(self, step: Step) -> Hashable:
        return step.kind

    def graph(self, step: Step) -> Graph:
        method = self.program.method("forward" + layout.LONG if step.kind else None)
        return graphs.model_step(self.board, method.sole_executable.graph, self._tokens_at, self._kinds)


class PagedModel(Model):
    """The method `step`, with a plan each for a piece of a prompt, for one token, and for a batch.

    The cache takes about `cache_bytes`, but at least what one sequence needs, and at most what all can use.
    """

    cache: PagedCache

    def __init__(
        self, program: Program, context: int, short_context: int, sequences: int, cache_bytes: int
    ) -> None:
        graph = _graph_of(program, layout.STEP)
        row_bytes = sum(nbytes(state.type) for state in graph.states if _is_recurrent(state))
        source_bytes = sum(nbytes(state.type) for state in graph.states if _is_source(state))
        block_bytes = (
            sum(nbytes(state.type) for state in graph.states) - row_bytes - source_bytes
        ) // context
        if source_bytes:
            sequences = max(min(cache_bytes // (source_bytes + context * block_bytes), sequences), 1)
            cache_bytes -= sequences * source_bytes
        rows = 0
        if row_bytes:
            # Beside its own, each sequence may leave two that others can start from.
            rows = max(min(cache_bytes // (2 if block_bytes else 1) // row_bytes, 3 * sequences), 3)
            sequences = min(sequences, rows - 2)
        affordable = (cache_bytes - rows * row_bytes) // block_bytes if block_bytes else sequences * context
        self.cache = PagedCache(max(min(affordable, sequences * context), context), context, rows)
        chunk = sym.high(_tensor_types(graph)[0].shape[1])
        super().__init__(
            program,
            Limits(context, short_context, sequences, LEAST_CHUNK, chunk if chunk >= LEAST_CHUNK else 1),
        )
        self.input_roles = ["tokens", "positions", "slots", "rows"]
        self._states = {state.name: self._pooled(state, rows) for state in graph.states}
        self._tower: GraphRunner | None = None
        # A picture that is longer than a piece of the prompt is needed again.
        self._last_features: tuple[bytes, Array] | None = None

    def runner(self, step: Step) -> GraphRunner:
        if step.pictures and not self._tower:
            self._tower = self._prepared(_graph_of(self.program, layout.ENCODE_PICTURE))
        return super().runner(step)

    def inputs(self, step: Step) -> list[Array]:
        sequences = step.sequences
        longest = max(sequence.fed for sequence in sequences) + step.length
        keys = min(longest + -longest % KEY_BUCKET, self.limits.context)
        rows = np.array(list(map(self._rows, sequences)), np.int64)
        slots = np.empty((len(sequences), keys), np.int64)
        for padded, sequence in zip(slots, sequences):
            own = self.cache.slots(sequence)[: sequence.fed + step.length]
            # Padding gets no weight, but another sequence's NaN would still spread.
            padded[: keys - len(own)] = ~own[0]
            padded[keys - len(own) :] = own
        tokens = np.array([_tokens(sequence, step.length) for sequence in sequences], np.int64)
        positions = np.array([[sequence.fed] for sequence in sequences]) + np.arange(step.length)
        for own, sequence in zip(positions, sequences):
            if sequence.rotary is not None:
                own[:] = sequence.positions(sequence.fed, sequence.fed + step.length)[0]
        return [tokens, positions, slots, rows, *(self._picture_inputs(step, keys) if step.pictures else ())]

    def _rows(self, sequence: Sequence) -> tuple[int, int]:
        if sequence.source:
            row = self._source_row(sequence.source)
            return row, row
        return self.cache.advance_rows(sequence)

    def _picture_inputs(self, step: Step, keys: int) -> list[Array]:
        (sequence,) = step.sequences
        start, stop = sequence.fed, sequence.fed + step.length
        parts = [self._features(p.source)[max(start - p.start, 0) : stop - p.start] for p in step.pictures]
        features = np.concatenate(parts)
        marks = np.zeros((1, keys), np.int64)
        for picture in sequence.pictures_in(0, stop):
            marks[0, keys - stop :][picture.start : picture.stop] = 1
        padded = np.pad(features, ((0, step.length - len(features)), (0, 0)))
        return [padded, sequence.positions(start, stop)[:, None], marks]

    def _features(self, source: Source) -> Array:
        if not self._last_features or self._last_features[0] != source.digest:
            assert self._tower
            self._last_features = source.digest, np.asarray(self._tower.run(source.inputs)[0])
        return self._last_features[1]

    def _variant(self, step: Step) -> Hashable:
        return step.kind, len(step.sequences) > 1, step.length > 1, bool(step.pictures)

    def graph(self, step: Step) -> Graph:
        if step.pictures:
            graph = self._with_own_states(_graph_of(self.program, layout.STEP_PICTURES))
            return graphs.model_step(self.board, graph, 0, _tensor_types(graph))
        context, _, sequences, _, chunk = self.limits
        count = sym.symbol("sequences", 2, sequences, _USUAL_BATCH) if len(step.sequences) > 1 else 1
        length = sym.symbol("length", LEAST_CHUNK, chunk, layout.USUAL_CHUNK) if step.length > 1 else 1
        # Kernels that know this factor load whole vectors, and check no edge.
        unit = math.gcd(KEY_BUCKET, context)
        least = min(KEY_BUCKET, context)
        keys = unit * sym.symbol("keys", least // unit, context // unit, layout.USUAL_KEYS // unit)
        kinds = [TensorType(DType.int64, (count, size)) for size in (length, length, keys, 2)]
        graph = _graph_of(self.program, layout.STEP + _SUFFIXES[step.kind])
        return graphs.model_step(self.board, self._with_own_states(graph), 0, kinds)

    def _with_own_states(self, graph: Graph) -> Graph:
        return replace(
            graph, states=[replace(self._states[s.name], id=s.id, update=s.update) for s in graph.states]
        )

    def _pooled(self, state: StateSpec, rows: int) -> StateSpec:
        first, second, *rest = state.type.shape
        if _is_source(state):
            shape = (self.limits.sequences, second, *rest)
        else:
            shape = (rows, second, *rest) if _is_recurrent(state) else (first, self.cache.blocks, *rest)
        return replace(state, name=self.board.prefix + state.name, type=TensorType(state.type.dtype, shape))


def _context(program: Program) -> int:
    graph = program.method().sole_executable.graph
    caches = [state.type.shape for state in graph.states if len(state.type.shape) == 4]
    declared = layout.CONTEXT in program.method_names
    ranks = sorted(len(kind.shape) for kind in _tensor_types(graph))
    if len(graph.inputs) != 2 or ranks != [1, 2] or not (caches or (declared and graph.states)):
        raise Unsupported(
            "This file is no language model: it must take tokens and positions, and keep a cache."
        )
    return int(program.method(layout.CONTEXT)() if declared else max(caches[0][1:3]))


def _tensor_types(graph: Graph) -> list[TensorType]:
    return [spec.type for spec in graph.inputs if isinstance(spec.type, TensorType)]


def _is_recurrent(state: StateSpec) -> bool:
    return state.name.startswith(layout.RECURRENT)


def _is_source(state: StateSpec) -> bool:
    return state.name.startswith(layout.SOURCE)


def _graph_of(program: Program, method: str) -> Graph:
    return program.method(method).sole_executable.graph


def _tokens(sequence: Sequence, length: int) -> list[int]:
    if sequence.pending is not None:
        return [~sequence.pending]
    return sequence.tokens[sequence.fed : sequence.fed + length]
