"""The graph of `forward(input_ids, cache_position)`, which gives the last position's logits."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._export.utils import _compiling_state_context

from etwgpu.backend.recording.recorder import Memory, Recorder
from etwgpu.backend.recording.shells import Shell
from etwgpu.backend.recording.sizes import generalized
from etwgpu.errors import ExportError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Node, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm import layout
from etwgpu.llm.export import caches

_USUAL_LENGTH = 64


class _Form(NamedTuple):
    """How the model is called."""

    # Whether it takes several tokens at once.
    chunked: bool
    # Whether it sees only the keys so far. The GPU's position must then be read back at each call.
    trimmed: bool = False
    # Whether it gets a padding mask, which hides nothing.
    masked: bool = False


class Recorded(NamedTuple):
    """The keys of the graph's constants are names of the model's weights, or those of `data`."""

    graph: Graph
    data: dict[str, bytes]
    vocabulary: int


def record(model: Any, context: int, precision: str) -> Recorded:
    """Takes the fastest form that gives the same graph at every length and position."""
    calls = _Calls(model, context, torch.float16 if precision == "f16" else torch.float32)
    try:
        with torch.inference_mode(), _compiling_state_context():
            graph = calls.best_graph()
    except Exception as error:
        reason = error if isinstance(error, Unsupported) else f"its code fails with a cache ({error!r})"
        raise ExportError(f"{model.config.model_type} cannot generate text here: {reason}.") from error
    return Recorded(replace(graph, precision=precision), calls.memory.data, calls.vocabulary)


class _Calls:
    def __init__(self, model: Any, context: int, dtype: torch.dtype) -> None:
        self.model = model
        self.context = context
        self.dtype = dtype
        self.memory = Memory()
        self.vocabulary = 0
        self.parameters = set(inspect.signature(model.forward).parameters)
        # Such a model does not count positions from 0, and knows best.
        if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
            self.parameters.discard("position_ids")
        self.carried: caches.Carried = {}

    def best_graph(self) -> Graph:
        if caches.has_linear_layers(self.model.config):
            self.carried = caches.carried_by(self._record(_Form(False), 1, 0)[1])
        *earlier, last = self._forms()
        for form in earlier:
            with contextlib.suppress(Exception):
                return self._graph(form)
        return self._graph(last)

    def _forms(self) -> list[_Form]:
        # Over several tokens, transformers' recurrences are Python loops, and some ignore the state so far.
        recurs = any(attribute == "recurrent_states" for _, attribute, _ in self.carried)
        # Attention of a model's own may take the last key for that of the last query.
        follows_mask = self.model._can_compile_fullgraph or self.model._supports_attention_backend
        forms = []
        for chunked in (False,) if recurs else (True, False):
            if follows_mask or recurs:
                forms += [_Form(chunked), _Form(chunked, masked=True)]
            forms.append(_Form(chunked, trimmed=True))
        return forms

    def _graph(self, form: _Form) -> Graph:
        most = min(layout.MAX_CHUNK, self.context - 1) if form.chunked else 1
        points = self._points(form, most)
        graphs = [self._record(form, length, first)[0] for length, first in points]
        if not graphs[0].states:
            raise Unsupported("it does not use transformers' cache")
        writer = NodeWriter(graphs[0])
        tokens, positions = graphs[0].inputs
        variables = {}
        if form.chunked:
            variables[0] = writer.add("aten.sym_size.int", Ref(tokens.id), 1)
        if form.trimmed:
            variables[1] = _first_position(writer, Ref(positions.id), self.context - 1)
        values = [[point[n] for n in variables] for point in points]
        graph = generalized(graphs, values, list(variables.values()), writer)
        length = sym.symbol("length", 1, most, min(_USUAL_LENGTH, most)) if form.chunked else 1
        inputs = [
            replace(tokens, type=TensorType(DType.int64, (1, length))),
            replace(positions, type=TensorType(DType.int64, (length,))),
        ]
        return replace(graph, inputs=inputs)

    def _points(self, form: _Form, most: int) -> list[tuple[int, int]]:
        """The lengths and first positions to record. Not sizes of one, for which code has shortcuts."""
        middle = most // 2 | 1
        last = self.context - 3
        if form.chunked and form.trimmed:
            return [(2, 0), (most, 0), (2, last), (middle, (last - middle) // 3 + 1)]
        if form.chunked:
            return [(2, 0), (most, 0), (middle, 0)]
        # A second call shows whether the first has left anything behind.
        return [(1, 1), (1, last + 1), (1, last // 2 + 1)] if form.trimmed else [(1, 0), (1, 0)]

    def _record(self, form: _Form, length: int, first: int) -> tuple[Graph, Any]:
        recorder = Recorder(self.memory)
        with _watched(self.model, recorder), recorder:
            tokens = recorder.input("input_ids", (1, length), torch.int64)
            start = recorder.input("cache_position", (length,), torch.int64)[0]
            call = caches.Call(
                recorder, self.context, self.dtype, length, start, first if form.trimmed else None
            )
            cache = caches.cache_of(self.model.config, call, self.carried)
            held = caches.carried_by(cache)
            optional = {
                "position_ids": (torch.arange(length) + start)[None],
                "logits_to_keep": 1,
                "cache" if "cache" in self.parameters else "past_key_values": cache,
            }
            if form.masked or form.trimmed:
                keys = first + length if form.trimmed else self.context
                optional["attention_mask"] = torch.ones(1, keys, dtype=torch.int64)
            given = {name: value for name, value in optional.items() if name in self.parameters}
            logits = self.model(input_ids=tokens, use_cache=True, return_dict=True, **given).logits[:, -1]
            if held and any(held.get(key) is not x for key, x in caches.carried_by(cache).items()):
                raise Unsupported("it replaces the tensors of its cache")
        self.vocabulary = logits.shape[-1]
        return recorder.finish(logits), cache


def _first_position(writer: NodeWriter, positions: Ref, most: int) -> Ref:
    first = writer.add(
        "aten._local_scalar_dense.default", writer.add("aten.select_copy.int", positions, 0, 0)
    )
    writer.nodes.append(Node("aten.sym_constrain_range.default", (first,), {"min": 0, "max": most}, ()))
    return writer.add("sym_min", writer.add("sym_max", first, 0), most)


@contextlib.contextmanager
def _watched(model: Any, recorder: Recorder) -> Iterator[None]:
    """Tells the recorder which module runs, and afterwards drops the constants that modules have cached.

    What they kept of the inputs stays, so that a later recording which reads it is refused.
    """
    paths = {module: path for path, module in model.named_modules()}
    before = [(table, dict(table)) for module in paths for table in (vars(module), module._buffers)]
    stack = [""]

    def enter(module: Any, *_: Any) -> None:
        stack.append(paths.get(module, stack[-1]))
        recorder.module = stack[-1]

    def leave(*_: Any) -> None:
        stack.pop()
        recorder.module = stack[-1]

    hooks = torch.nn.modules.module
    try:
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
            yield
    finally:
        for table, old in before:
            for name, value in list(table.items()):
                if isinstance(value, Shell) and not recorder.varies(value) and value is not old.get(name):
                    del table[name]
                    table.update({name: old[name]} if name in old else {})
