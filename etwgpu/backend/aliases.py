"""Tensors of a program that are one tensor under several names."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from etwgpu.backend.buffers import Place, place, stored_tensor
from etwgpu.backend.draft import Draft


def without_aliases(program: ExportedProgram) -> ExportedProgram:
    """Keeps the first name of each buffer, since torch cannot decompose a write to one that has two.

    Tracing also lifts a buffer apart where the model reaches it through a plain attribute, as Hugging
    Face's static cache does.
    """
    specs = list(enumerate(program.graph_signature.input_specs))
    first: dict[Place, int] = {}
    duplicates: dict[int, int] = {}
    for kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
        for position, spec in specs:
            if spec.kind != kind or (where := place(stored_tensor(program, spec))) is None:
                continue
            if where in first:
                duplicates[position] = first[where]
            elif kind == InputKind.BUFFER:
                first[where] = position
    if not duplicates:
        return program
    draft = Draft(program)
    placeholders: list[Node] = list(draft.specs)
    for duplicate, original in duplicates.items():
        draft.merge(placeholders[duplicate], placeholders[original])
    return draft.finish()


def with_own_buffers(program: ExportedProgram) -> torch.fx.GraphModule:
    """The program as a module whose calls leave the program's buffers as they are."""
    module = program.module()
    for name, buffer in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    return module
