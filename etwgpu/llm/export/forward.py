"""Records a call of a model with its cache, which gives each sequence's last logits."""

import contextlib
import inspect
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from etwgpu.backend.recording.recorder import Memory, Recorder
from etwgpu.backend.recording.sizes import generalized
from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Node, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm import layout
from etwgpu.llm.export import caches, paged
from etwgpu.llm.export.watching import tracing, watched


class Recorded(NamedTuple):
    """The keys of the graph's constants are names of the model's weights, or those of `data`.

    A graph that `is_paged` has the inputs of `paged.INPUTS`. Any other is the method `forward`.
    """

    graph: Graph
    is_paged: bool
    data: dict[str, bytes]
    vocabulary: int


class Caller:
    """Gives a decoder-only model its arguments. Other kinds of model have subclasses."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters = set(inspect.signature(model.forward).parameters)
        # Such a model does not count positions from 0, and knows best.
        if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
            self.parameters.discard("position_ids")

    def arguments(
        self, call: caches.Call, tokens: torch.Tensor, mask: torch.Tensor | None, cache: Any
    ) -> dict[str, Any]:
        """The model gets those that it has parameters for."""
        return {"input_ids": tokens, "position_ids": call.positions, "attention_mask": mask, "cache": cache}

    def logits(self, arguments: dict[str, Any]) -> torch.Tensor:
        """Of the last position."""
        named = arguments | {"logits_to_keep": 1}
        if "cache" not in self.parameters:
            named["past_key_values"] = named.pop("cache")
        given = {name: value for name, value in named.items() if name in self.parameters}
        logits: torch.Tensor = self.model(use_cache=True, return_dict=True, **given).logits
        return logits[:, -1]


def record(caller: Caller, context: int, precision: str) -> Recorded:
    """Takes the fastest form that gives the same graph at every length and position."""
    calls = _Calls(caller, context, precision)
    with tracing(caller.model, "generate text"):
        graph, is_paged = calls.best_graph()
    return Recorded(replace(graph, precision=precision), is_paged, calls.memory.data, calls.vocabulary)


def record_pieces(caller: Caller, context: int, precision: str) -> Recorded:
    """The paged form for pieces of a prompt, of a model that is known to have it."""
    calls = _Calls(caller, context, precision)
    graph = calls.paged(longest_chunk(context), checks_padding=False)
    return Recorded(replace(graph, precision=precision), True, calls.memory.data, calls.vocabulary)


def longest_chunk(context: int) -> int:
    return min(layout.MAX_CHUNK, context - 1)


class _Calls:
    def __init__(self, caller: Caller, context: int, precision: str) -> None:
        self.caller = caller
        self.model = caller.model
        self.context = context
        self.dtype = caches.dtype_of(precision)
        self.memory = Memory()
        self.vocabulary = 0
        self.carried: caches.Carried = {}

    def best_graph(self) -> tuple[Graph, bool]:
        if caches.has_linear_layers(self.model.config):
            self.carried = caches.carried_by(self._record_alone(1, 0)[1])
        # Over several tokens, transformers' recurrences are Python loops, and some ignore the state so far.
        recurs = any(attribute == "recurrent_states" for _, attribute, _ in self.carried)
        chunks = [1] if recurs else [longest_chunk(self.context), 1]
        # Attention of a model's own may ignore the padding.
        follows_mask = self.model._can_compile_fullgraph or self.model._supports_attention_backend
        forms = [self.paged, self._alone] if follows_mask or recurs else [self._alone]
        *earlier, (last_chunk, last) = itertools.product(chunks, forms)
        for chunk, form in earlier:
            with contextlib.suppress(Exception):
                return form(chunk), form == self.paged
        return last(last_chunk), False

    def paged(self, chunk: int, checks_padding: bool = True) -> Graph:
        """Several sequences, padded on the left to one count of keys, as transformers itself batches them."""
        # Of sequences, tokens and keys. Not sizes of one, for which code has shortcuts.
        least, middle = min(chunk, 2), chunk // 2 | 1
        points = [(2, least, self.context), (layout.MAX_SEQUENCES, least, self.context), (2, least, 3)]
        points += [(2, chunk, self.context)] if chunk > 1 else []
        points.append((13, middle, (middle + self.context) // 2 + 1))
        graphs = [self._record_paged(*point) for point in points]
        if checks_padding:
            paged.require_indifference_to_padding(graphs[0])
        writer = NodeWriter(graphs[0])
        tokens, _, slots, *_ = (Ref(spec.id) for spec in graphs[0].inputs)
        count, length, keys = (
            writer.add("aten.sym_size.int", *x) for x in ((tokens, 0), (tokens, 1), (slots, 1))
        )
        variables = [count, keys]
        if chunk > 1:
            # The product is zero at all points but the last.
            variables += [
                length,
                writer.add("mul", writer.add("sub", count, 2), writer.add("sub", length, 2)),
            ]
        values = [(b, k, n, (b - 2) * (n - 2))[: len(variables)] for b, n, k in points]
        return _taking(generalized(graphs, values, variables, writer), chunk)

    def _alone(self, chunk: int) -> Graph:
        """One sequence, which sees only its keys so far. The position must be read back at each call."""
        middle = chunk // 2 | 1
        last = self.context - 3
        # Of tokens, and the first position.
        points = [(1, 1), (1, last + 1), (1, last // 2 + 1)]
        if chunk > 1:
            points = [(2, 0), (2, last), (chunk, 0), (middle, (last - middle) // 3 + 1)]
        graphs = [self._record_alone(*point)[0] for point in points]
        writer = NodeWriter(graphs[0])
        tokens, positions = (Ref(spec.id) for spec in graphs[0].inputs)
        variables = [_first_position(writer, positions, self.context - 1)]
        if chunk > 1:
            variables.append(writer.add("aten.sym_size.int", tokens, 1))
        values = [(first, length)[: len(variables)] for length, first in points]
        return _taking(generalized(graphs, values, variables, writer), chunk)

    def _record_paged(self, count: int, length: int, keys: int) -> Graph:
        recorder = Recorder(self.memory)
        shapes = ((count, length), (count, length), (count, keys), (count, keys), (), (count, 2))
        with watched(self.model, recorder):
            tokens, positions, slots, mask, past, rows = (
                recorder.input(name, shape, torch.int64)
                for name, shape in zip(paged.INPUTS, shapes, strict=True)
            )
            call = caches.Call(recorder, self.context, self.dtype, positions, past, slots, rows)
            logits, _ = self._logits(call, tokens, mask)
        return recorder.finish(logits)

    def _record_alone(self, length: int, first: int) -> tuple[Graph, Any]:
        recorder = Recorder(self.memory)
        with watched(self.model, recorder):
            tokens = recorder.input("input_ids", (1, length), torch.int64)
            start = recorder.input("cache_position", (length,), torch.int64)[0]
            positions = (torch.arange(length) + start)[None]
            rows = torch.zeros(1, 2, dtype=torch.int64)
            call = caches.Call(recorder, self.context, self.dtype, positions, first, None, rows)
            logits, cache = self._logits(call, tokens, torch.ones(1, first + length, dtype=torch.int64))
        return recorder.finish(logits), cache

    def _logits(
        self, call: caches.Call, tokens: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        cache = caches.cache_of(self.model.config, call, self.carried)
        held = caches.carried_by(cache)
        # Padding only ever lies among the earlier keys.
        arguments = self.caller.arguments(call, tokens, mask if caches.has_keys(cache) else None, cache)
        logits = self.caller.logits(arguments)
        if held and any(held.get(key) is not x for key, x in caches.carried_by(cache).items()):
            raise Unsupported("it replaces the tensors of its cache")
        call.remember()
        self.vocabulary = logits.shape[-1]
        return logits, cache


def _taking(graph: Graph, chunk: int) -> Graph:
    """Its first two inputs get the types that `forward` has."""
    if not graph.states:
        raise Unsupported("it does not use transformers' cache")
    length = sym.symbol("length", 1, chunk, layout.USUAL_CHUNK) if chunk > 1 else 1
    tokens, positions, *others = graph.inputs
    tokens = replace(tokens, type=TensorType(DType.int64, (1, length)))
    positions = replace(positions, type=TensorType(DType.int64, (length,)))
    return replace(graph, inputs=[tokens, positions, *others])


def _first_position(writer: NodeWriter, positions: Ref, most: int) -> Ref:
    first = writer.add(
        "aten._local_scalar_dense.default", writer.add("aten.select_copy.int", positions, 0, 0)
    )
    writer.nodes.append(Node("aten.sym_constrain_range.default", (first,), {"min": 0, "max": most}, ()))
    return writer.add("sym_min", writer.add("sym_max", first, 0), most)
