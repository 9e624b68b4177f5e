"""Keeps the writes to buffers and arguments that torch and ExecuTorch would lose, or refuses them."""

import collections
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Graph, Node

from etwgpu.backend.buffers import Buffer, check_apart, place, stored_tensor
from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import arguments, base, located
from etwgpu.backend.workarounds import ASSIGNMENT
from etwgpu.errors import ExportError

_aten = torch.ops.aten
STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION)
TOO_LATE = (
    "to_edge has already run, so the partitioner cannot mend that. "
    "Use etwgpu.export or to_edge_transform_and_lower"
)


def written_bases(graph: Graph) -> set[Node]:
    """The tensors whose memory some op of `graph` changes in place."""
    return {base(tensor) for node in graph.nodes for tensor in _changed(node)}


def _changed(node: Node) -> list[Node]:
    """The tensors that `node` changes in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return []
    given = arguments(node)
    found: list[Node] = []
    torch.fx.map_arg([given.get(a.name) for a in schema.arguments if a.is_write], found.append)
    return found


def _updates(program: ExportedProgram | Draft) -> list[tuple[OutputSpec, Any]]:
    """In a functional graph, the new value of each buffer and argument that is written to."""
    signature = program.signature if isinstance(program, Draft) else program.graph_signature
    results: Any = program.graph.output_node().args[0]
    return [(spec, node) for spec, node in zip(signature.output_specs, results) if spec.kind in _WRITES]


def with_every_write(program: ExportedProgram) -> ExportedProgram:
    """Makes each new value of a buffer or an argument a tensor of its own, with the type of the old one.

    torch takes the source of a last `copy_` for the new value, whatever its shape and dtype. ExecuTorch
    then drops the write if that source is another input, and writes the others back one after another.
    """
    written = {node.name for node in written_bases(program.graph) if node.op == "placeholder"}
    if not written and not _updates(program):
        return program
    _check_overlaps(program, written)
    draft = Draft(program)
    _part_storages(draft, program, written)
    _read_before_assignments(draft)
    for node in list(draft.graph.nodes):
        if node.target is _aten.copy_.default and base(node.all_input_nodes[0]).op == "placeholder":
            node.update_arg(1, _own_value(draft, node, *node.args[:2]))
        elif node.target is _aten._foreach_copy_.default:
            targets, sources = node.args[:2]
            pairs = zip(targets, sources, strict=True)
            node.update_arg(1, [_own_value(draft, node, *pair) for pair in pairs])
    output = draft.graph.output_node()
    results = list(output.args[0])
    for position, (_, value) in enumerate(_updates(draft)):
        if base(value).op == "placeholder" or results.count(value) > 1:
            results[position] = _clone(draft, output, value)
    output.args = (tuple(results),)
    return draft.finish()


def _own_value(draft: Draft, beside: Node, target: Any, source: Any) -> Node:
    old = target.meta["val"]
    new = source.meta["val"] if isinstance(source, Node) else source
    # Sizes are compared as text, which puts no guard on a dynamic one.
    if not isinstance(new, torch.Tensor) or (old.dtype, str(old.shape)) != (new.dtype, str(new.shape)):
        source = draft.call(beside, _aten.copy.default, target, source)
    return _clone(draft, beside, source)


def _clone(draft: Draft, beside: Node, source: Node) -> Node:
    """ExecuTorch cannot keep every layout."""
    return draft.call(beside, _aten.clone.default, source, memory_format=torch.contiguous_format)


def _read_before_assignments(draft: Draft) -> None:
    """Tracing turns each `self.buffer = value` into a last `copy_`, which may overwrite another's value."""
    output = draft.graph.output_node()
    assignments = [node for node in draft.graph.nodes if node.name.startswith(ASSIGNMENT)]
    assigned = {base(node) for node in assignments}
    for user in [*assignments, output]:
        for source in user.all_input_nodes if user is output else user.all_input_nodes[1:]:
            if base(source) in assigned:
                user.replace_input_with(source, _clone(draft, assignments[0], source))


def _part_storages(draft: Draft, program: ExportedProgram, written: set[str]) -> None:
    """torch cannot decompose a write to a buffer whose storage another tensor shares, even if apart."""
    tensors = {
        node: stored_tensor(program, spec) for node, spec in draft.specs.items() if spec.kind in STORED
    }
    storages = {
        node: tensor.untyped_storage().data_ptr() for node, tensor in tensors.items() if place(tensor)
    }
    owners = {storage: node for node, storage in storages.items() if node.name in written}
    for node, storage in storages.items():
        if owners.get(storage, node) is not node:
            draft.replace_tensor(node, tensors[node].detach().clone())


def _check_overlaps(program: ExportedProgram, written: set[str]) -> None:
    targets = {spec.target for spec, _ in _updates(program)}
    buffers = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        if spec.kind in STORED and node.users:
            is_written = node.name in written or spec.target in targets
            buffers.append(Buffer(str(spec.target), stored_tensor(program, spec), is_written))
    check_apart(buffers)


def check_writes(program: ExportedProgram) -> None:
    """Refuses an edge program in which a write would be lost. `with_every_write` prevents most of these."""
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.PARAMETER_MUTATION:
            raise ExportError(
                f"The model writes to the parameter {spec.target!r}, but a file keeps only writes to "
                f"buffers. Make it one, with register_buffer."
            )
    buffers = {spec.target: node for node, spec in specs.items() if spec.kind == InputKind.BUFFER}
    given = {node.name: node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
    updates = {
        (buffers if spec.kind == OutputKind.BUFFER_MUTATION else given)[str(spec.target)]: value
        for spec, value in _updates(program)
    }
    counts = collections.Counter(updates.values())
    for target, value in updates.items():
        name = specs[target].target or target.name
        rewrite = f"{name}.copy_(value.expand_as({name}).to({name}.dtype).clone())"
        is_input = value in specs and value is not target
        if is_input and (specs[value].kind == specs[target].kind or value in updates):
            raise ExportError(
                f"The model copies {specs[value].target or value.name!r} into {name!r}, and ExecuTorch "
                f"would lose that write. {TOO_LATE}, or write {name}.copy_(value.clone())."
            )
        old = target.meta["val"]
        new = value.meta["val"]
        differs = (old.dtype, str(old.shape)) != (new.dtype, str(new.shape))
        if counts[value] > 1 or (differs and any(user.op != "output" for user in value.users)):
            raise ExportError(
                f"{located(value)}torch has put this value in the place of {name!r}, which it is copied "
                f"into, and so may read or write the wrong one. {TOO_LATE}, or write {rewrite}."
            )


def rename_arguments(program: ExportedProgram) -> None:
    """ExecuTorch writes a buffer's new value to an argument that has the buffer's name."""
    signature = program.graph_signature
    taken = {str(spec.target) for spec in signature.input_specs if spec.kind in STORED}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT or node.name not in taken:
            continue
        old = node.name
        while node.name in taken:
            node._rename(f"{node.name}_argument")
        signature.replace_all_uses(old, node.name)
        for output in signature.output_specs:
            if output.kind == OutputKind.USER_INPUT_MUTATION and output.target == old:
                output.target = node.name
    program.graph_module.recompile()
