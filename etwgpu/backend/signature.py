"""The Signature of an exported program."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from etwgpu.backend.buffers import Buffer, buffer_name
from etwgpu.backend.from_fx import is_zeros
from etwgpu.backend.from_sympy import Translator
from etwgpu.errors import ExportError, Unsupported
from etwgpu.ir.signature import Omission, Parameter, Signature, Tree
from etwgpu.serialization import checks


class PartitionedMethod:
    """What only the partitioner sees of a method. Make it once the nodes are tagged.

    Attributes:
        own_signature: Its Signature, but for what depends on the other methods and on real weights.
        delegated: Whether it has a delegate, to carry its Signature.
        used: The buffers that the method reads or writes, by name.
        written: Those that it writes.
    """

    def __init__(self, program: ExportedProgram, omissions: tuple[Omission, ...], delegated: bool) -> None:
        self.delegated = delegated
        self.own_signature = _signature(program, omissions)
        outputs = program.graph_signature.output_specs
        self.written = {str(spec.target) for spec in outputs if spec.kind == OutputKind.BUFFER_MUTATION}
        specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
        self.used = [
            name
            for node, spec in specs
            if (name := buffer_name(spec)) and (node.users or name in self.written)
        ]
        # These hold fake tensors while the partitioner runs. ExecuTorch then puts the real ones in.
        self._tables = (program.state_dict, program.constants)
        self._buffers: list[Buffer] | None = None

    def buffers(self) -> list[Buffer]:
        """Call it after partitioning, and before the delegates take their buffers out of the program."""
        if self._buffers is None:
            tensors: dict[str, Any] = {**self._tables[1], **self._tables[0]}
            self._buffers = [Buffer(name, tensors[name], name in self.written) for name in self.used]
        return self._buffers

    def signature(self, shared: Mapping[str, str], store: Callable[[torch.Tensor], str]) -> Signature:
        """`shared` gives buffers their names in the file, and `store` keeps their first values."""
        outer = self.own_signature.outer
        first_values = {
            outer.index(buffer.name): "" if is_zeros(buffer.tensor) else store(buffer.tensor)
            for buffer in self.buffers()
            if buffer.written and buffer.name in outer
        }
        names = tuple(shared.get(name, name) if name in self.used else "" for name in outer)
        return replace(self.own_signature, outer=names, first_values=tuple(first_values.items()))


def _signature(program: ExportedProgram, omissions: tuple[Omission, ...]) -> Signature:
    call: Any = program.module_call_graph[0].signature
    args, kwargs = tree(call.in_spec).children
    names = list(call.forward_arg_names or ())[: len(args.children)]
    names += [f"input_{i}" for i in range(len(names), len(args.children))]
    arguments = Tree("dict", args.children + kwargs.children, (*names, *kwargs.keys))

    translator = Translator()
    types = []
    outer = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            value = spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
            try:
                types.append(translator.argument(value, repr))
            except Unsupported as error:
                raise ExportError(f"input {node.name}: {error}") from error
        elif "delegation_tag" not in node.meta:
            outer.append(buffer_name(spec))
    inputs = tuple(map(Parameter, arguments.paths(), types))
    return Signature(arguments, len(names), inputs, tree(call.out_spec), tuple(outer), omissions)


def tree(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    children = tuple(map(tree, spec.children()))
    kind = spec.type
    context = spec.context
    if kind in (tuple, list):
        return Tree(kind.__name__, children)
    if not isinstance(kind, type) or issubclass(kind, tuple):
        # pytree's type for a namedtuple is the factory function; torch.return_types are classes.
        return Tree("namedtuple", children, getattr(context, "_fields", None) or spec.type.__match_args__)
    is_dict = kind.__module__ in ("builtins", "collections") and issubclass(kind, dict)
    keys = checks.keys(context, len(children))
    if is_dict:
        return Tree("dict", children, keys)
    return Tree("record", children, keys, f"{kind.__module__}:{kind.__qualname__}")
