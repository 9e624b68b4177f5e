"""Buffers that share their memory with something else: a traced constant, or the exported program."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind


def without_aliases(program: ExportedProgram) -> ExportedProgram:
    """Hugging Face's static cache reaches its buffers through plain attributes, which tracing lifts apart."""

    def place(target: str | None) -> object:
        tensor = tensors.get(str(target))
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not tensor.numel():
            return object()
        return tensor.data_ptr() or object(), tensor.shape, tensor.stride(), tensor.dtype

    tensors, specs = {**program.state_dict, **program.constants}, program.graph_signature.input_specs
    inputs = list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True))
    buffers = {place(spec.target): node for node, spec in inputs if spec.kind == InputKind.BUFFER}
    for node, spec in inputs:
        if spec.kind == InputKind.CONSTANT_TENSOR and (buffer := buffers.get(place(spec.target))):
            node.replace_all_uses_with(buffer)
            program.graph.erase_node(node)
            specs.remove(spec)
            del program.constants[str(spec.target)]
    if len(specs) < len(inputs):
        program.graph_module.recompile()
    return program


def with_own_buffers(program: ExportedProgram) -> torch.fx.GraphModule:
    """The program as a module whose calls leave the program's buffers as they are."""
    module = program.module()
    for name, buffer in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    return module
