"""Editing an exported program. Tracing a large model again would take several times as long."""

import copy
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from etwgpu.backend.nodes import graphs

_PROVENANCE = ("nn_module_stack", "stack_trace")


class Draft:
    """A copy of a program's graph and signature. It shares the weights, and leaves the program as it is."""

    def __init__(self, program: ExportedProgram) -> None:
        self.module = copy.deepcopy(program.graph_module)
        self.graph = self.module.graph
        for node, original in zip(self.graph.nodes, program.graph.nodes, strict=True):
            node.name = original.name  # Copying renames a node that is called like a builtin.
        self.signature = copy.deepcopy(program.graph_signature)
        placeholders = self.graph.find_nodes(op="placeholder")
        self.specs = dict(zip(placeholders, self.signature.input_specs, strict=True))
        self.state_dict = dict(program.state_dict)
        self.constants = dict(program.constants)
        values = [node.meta.get("val") for node in self.graph.nodes]
        self.fake_mode = detect_fake_mode(values) or FakeTensorMode()
        if self.fake_mode.shape_env:
            # ExecuTorch's passes leave these behind, which a new node would be asked to account for.
            self.fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
        self._program = program

    def call(self, beside: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node just before `beside`, from the same line of the model."""
        with beside.graph.inserting_before(beside):
            node: Node = beside.graph.call_function(op, args, kwargs)
        node.meta = {key: beside.meta[key] for key in _PROVENANCE if key in beside.meta}
        node.meta.setdefault("nn_module_stack", {})
        with self.fake_mode:
            node.meta["val"] = op(*torch.fx.map_arg(args, lambda source: source.meta["val"]), **kwargs)
        if bindings := compute_unbacked_bindings(self.fake_mode.shape_env, node.meta["val"]):
            node.meta["unbacked_bindings"] = bindings
        return node

    def constant(self, tensor: torch.Tensor) -> Node:
        """A new placeholder that holds `tensor`."""
        arguments = (node for node in self.graph.nodes if node not in self.specs or self._is_argument(node))
        with self.graph.inserting_before(next(arguments)):
            node: Node = self.graph.placeholder("c_lifted")
        node.target = node.name
        node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        self.constants[node.name] = tensor
        self.specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name)
        return node

    def replace_tensor(self, placeholder: Node, tensor: torch.Tensor) -> None:
        target = str(self.specs[placeholder].target)
        table = self.state_dict if target in self.state_dict else self.constants
        if isinstance(table[target], torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, table[target].requires_grad)
        table[target] = tensor
        placeholder.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)

    def merge(self, duplicate: Node, original: Node) -> None:
        """Make the placeholder `original` serve the users of `duplicate` too."""
        for output in self.signature.output_specs:
            if output.kind == OutputKind.BUFFER_MUTATION and output.target == self.specs[duplicate].target:
                output.target = self.specs[original].target
        duplicate.replace_all_uses_with(original)
        self.remove(duplicate)

    def remove(self, placeholder: Node) -> None:
        target = str(self.specs.pop(placeholder).target)
        self.state_dict.pop(target, None)
        self.constants.pop(target, None)
        self.graph.erase_node(placeholder)

    def finish(self) -> ExportedProgram:
        self.signature.input_specs[:] = [self.specs[n] for n in self.graph.nodes if n.op == "placeholder"]
        results: Any = self.graph.output_node().args[0]
        for output, result in zip(self.signature.output_specs, results, strict=True):
            if isinstance(result, Node):
                output.arg = type(output.arg)(**{**vars(output.arg), "name": result.name})
        for graph in graphs(self.module):
            graph.owning_module.recompile()  # type: ignore[union-attr]
        return self._program._update(
            self.module, self.signature, state_dict=self.state_dict, constants=self.constants
        )

    def _is_argument(self, node: Node) -> bool:
        return self.specs[node].kind is InputKind.USER_INPUT
