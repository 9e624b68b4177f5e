"""The methods of a model that was recorded over a paged cache."""

from collections.abc import Sequence
from dataclasses import replace

from etwgpu.errors import Unsupported
from etwgpu.ir import graph_edits, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.ir.sym import Size
from etwgpu.llm import layout

# Of the recording. `mask` is zero at the padding, and `past` counts the keys before the call's own.
INPUTS = ("tokens", "positions", "slots", "mask", "past", "rows")
_COMPARISONS = tuple(f"aten.{name}.Tensor" for name in ("lt", "le", "gt", "ge", "eq", "ne"))


def require_indifference_to_padding(graph: Graph) -> None:
    """`past` counts the padding too, so it may only meet the numbers of keys, in a mask or a distance."""
    ids = {spec.name: spec.id for spec in graph.inputs}
    shifted: set[int | None] = {ids["past"]}
    for node in graph.nodes:
        operands = [ref.id for ref in graph_edits.reads(node)]
        is_distance = node.op == "aten.sub.Tensor" and shifted.isdisjoint(operands[:1])
        cancels = len(operands) == 2 and (node.op in _COMPARISONS or is_distance)
        if not shifted.isdisjoint(operands) and not cancels:
            shifted.update(node.results)
    results = graph_edits.refs([graph.outputs, [state.update for state in graph.states]])
    if any(ref.id in shifted for ref in results):
        raise Unsupported("it takes positions from the length of its cache")
    live = graph_edits.live_ids(graph)
    if ids["slots"] in live and ids["mask"] not in live:
        raise Unsupported("it ignores the padding mask")


def methods(recorded: Graph, context: int) -> dict[str, Graph]:
    kind = recorded.inputs[0].type
    assert isinstance(kind, TensorType)
    return {
        "forward": _forward(recorded, kind.shape[1], context),
        layout.STEP: _step(recorded, kind.shape[1], context),
    }


def _forward(recorded: Graph, length: Size, context: int) -> Graph:
    """One sequence, whose slots are its positions."""
    writer = NodeWriter(recorded)
    inputs = _inputs(writer, input_ids=(1, length), cache_position=(length,))
    tokens, given = (Ref(spec.id) for spec in inputs)
    first = writer.add("aten.slice_copy.Tensor", given, 0, 0, 1)
    count = writer.add("aten.sym_size.int", tokens, 1)

    def run(start: Ref | int, stop: Ref) -> Ref:
        """From so many positions after the first."""
        steps = writer.add("aten.arange.start_step", start, stop, dtype=DType.int64)
        return writer.add("aten.unsqueeze_copy.default", writer.add("aten.add.Tensor", steps, first), 0)

    slots = writer.add("aten.clamp.default", run(writer.add("sub", count, context), count), -1)
    rows = writer.add("aten.full.default", [1, 2], 0, dtype=DType.int64)
    return _called(recorded, writer, inputs, (tokens, run(0, count), slots, rows))


def _step(recorded: Graph, length: Size, context: int) -> Graph:
    writer = NodeWriter(recorded)
    count = sym.symbol("sequences", 1, layout.MAX_SEQUENCES, 1)
    keys = sym.symbol("keys", 1, context, layout.USUAL_KEYS)
    inputs = _inputs(
        writer, tokens=(count, length), positions=(count, length), slots=(count, keys), rows=(count, 2)
    )
    return _called(recorded, writer, inputs, [Ref(spec.id) for spec in inputs])


def step_with_pictures(recorded: Graph, context: int) -> Graph:
    """One sequence. The recording has further inputs, which pictures.py adds, and they follow the usual."""
    kinds = [spec.type for spec in recorded.inputs if isinstance(spec.type, TensorType)]
    writer = NodeWriter(recorded)
    length = kinds[0].shape[1]
    keys = sym.symbol("keys", 1, context, layout.USUAL_KEYS)
    inputs = _inputs(writer, tokens=(1, length), positions=(1, length), slots=(1, keys), rows=(1, 2))
    features, places, marks = recorded.inputs[len(INPUTS) :]
    own = [
        replace(features, type=TensorType(DType.float32, (length, kinds[len(INPUTS)].shape[1]))),
        replace(places, type=TensorType(DType.int64, (3, 1, length))),
        replace(marks, type=TensorType(DType.int64, (1, keys))),
    ]
    usual = replace(recorded, inputs=recorded.inputs[: len(INPUTS)])
    return _called(usual, writer, inputs + own, [Ref(spec.id) for spec in inputs])


def _inputs(writer: NodeWriter, **shapes: tuple[Size, ...]) -> list[InputSpec]:
    return [
        InputSpec(next(writer.ids), name, TensorType(DType.int64, shape)) for name, shape in shapes.items()
    ]


def _called(recorded: Graph, writer: NodeWriter, inputs: list[InputSpec], arguments: Sequence[Ref]) -> Graph:
    """A negative slot is padding. Its complement is a slot that may be read."""
    tokens, positions, slots, rows = arguments
    is_key = writer.add("aten.ge.Scalar", slots, 0)
    readable = writer.add("aten.where.self", is_key, slots, writer.add("aten.bitwise_not.default", slots))
    mask = writer.add("aten._to_copy.default", is_key, dtype=DType.int64)
    keys, length = (writer.add("aten.sym_size.int", x, 1) for x in (slots, tokens))
    past = writer.add("aten.full.default", [], writer.add("sub", keys, length), dtype=DType.int64)
    given = zip(recorded.inputs, (tokens, positions, readable, mask, past, rows), strict=True)
    aliases = [Node("aten.alias_copy.default", (value,), {}, (spec.id,)) for spec, value in given]
    return replace(recorded, inputs=inputs, nodes=[*writer.nodes, *aliases, *recorded.nodes])
