"""A region with its weights as a Graph, by the same steps as a delegate of an export."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import GraphModule

from etwgpu.backend.from_fx import GraphBuilder, contents
from etwgpu.dynamo.options import Options
from etwgpu.ir.graph import Graph


def to_graph(
    module: GraphModule, weights: Mapping[int, torch.Tensor], options: Options
) -> tuple[Graph, dict[str, memoryview]]:
    """`weights` are by the positions of their placeholders. Their data is by a digest of its bytes."""
    data: dict[str, memoryview] = {}

    def store(tensor: torch.Tensor) -> str:
        raw = contents(tensor).numpy().data
        key = hashlib.sha256(raw).hexdigest()[:32] if raw else ""
        data[key] = raw
        return key

    program = _program(copy.deepcopy(module), weights)
    if options.quantize:
        from etwgpu.backend.quantization.weights import quantized

        program = quantized(program, options.quantize, group_size=options.group_size)
    return GraphBuilder(store, {}, options.precision, options.narrow_f64).build(program), data


def _program(module: GraphModule, weights: Mapping[int, torch.Tensor]) -> ExportedProgram:
    inputs = []
    parameters: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        argument = TensorArgument(node.name)
        if position not in weights:
            inputs.append(InputSpec(InputKind.USER_INPUT, argument, None))
        elif isinstance(weight := weights[position], torch.nn.Parameter):
            # The program must not keep the model's own objects alive.
            parameters[node.name] = torch.nn.Parameter(weight.detach(), requires_grad=False)
            inputs.append(InputSpec(InputKind.PARAMETER, argument, node.name))
        else:
            constants[node.name] = weight.detach()
            inputs.append(InputSpec(InputKind.CONSTANT_TENSOR, argument, node.name))
    results = module.graph.output_node().all_input_nodes
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in results]
    signature = ExportGraphSignature(inputs, outputs)
    return ExportedProgram(module, module.graph, signature, parameters, {}, [], constants=constants)
