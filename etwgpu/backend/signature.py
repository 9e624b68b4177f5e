"""The Signature of an exported program."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from etwgpu.backend.values import Translator
from etwgpu.errors import ExportError, Unsupported
from etwgpu.ir.signature import Omission, Parameter, Signature, Tree
from etwgpu.serialization import checks


def signature(program: ExportedProgram, omissions: tuple[Omission, ...] = ()) -> Signature:
    """Call it once the nodes are tagged, since it lists the buffers that no delegate takes."""
    call: Any = program.module_call_graph[0].signature
    args, kwargs = tree(call.in_spec).children
    names = list(call.forward_arg_names or ())[: len(args.children)]
    names += [f"input_{i}" for i in range(len(names), len(args.children))]
    arguments = Tree("dict", args.children + kwargs.children, (*names, *kwargs.keys))

    translator, types, outer = Translator(), [], []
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


def buffer_name(spec: Any) -> str:
    """The name of one of the model's buffers, and nothing for any other input."""
    # ExecuTorch turns the Python scalars in a graph into buffers too.
    own = spec.kind == InputKind.BUFFER and not spec.target.startswith("_lifted_tensor_constant")
    return spec.target if own else ""


def tree(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    children = tuple(map(tree, spec.children()))
    kind, context = spec.type, spec.context
    if kind in (tuple, list):
        return Tree(kind.__name__, children)
    if not isinstance(kind, type) or issubclass(kind, tuple):
        # pytree's type for a namedtuple is the factory function; torch.return_types are classes.
        return Tree("namedtuple", children, getattr(context, "_fields", None) or spec.type.__match_args__)
    is_dict = kind.__module__ in ("builtins", "collections") and issubclass(kind, dict)
    return Tree("dict" if is_dict else "record", children, checks.keys(context, len(children)))
