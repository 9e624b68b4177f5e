"""Records the ops of one call. A write gives a tensor a new value, so the nodes have no side effects."""

import functools
import hashlib
import itertools
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from etwgpu import ops
from etwgpu.backend.from_fx import contents
from etwgpu.backend.from_sympy import Translator
from etwgpu.backend.nodes import copying_name, op_name
from etwgpu.backend.recording.shells import Layout, Shell, result_layouts, signature
from etwgpu.errors import Unsupported
from etwgpu.ir import graph_edits
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, WeightSpec

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default, *_ALIASES)
_OWN_FOLDERS = (torch.__path__[0], __file__)
HIDDEN_STATE = "it keeps state between calls outside transformers' cache"


@dataclass(eq=False)
class _Value:
    """What a tensor holds now. A view is `op` of its `base`, and is stale once that has another `ref`."""

    tensor: torch.Tensor
    ref: Ref
    base: "_Value | None" = None
    base_ref: Ref | None = None
    op: Any = None
    args: tuple[Any, ...] = ()
    part: int = 0


@dataclass
class Memory:
    """What recordings of one model share: its layers repeat, and so do the recordings."""

    # By call: the layouts of its results, or why the GPU cannot run it.
    results: dict[Any, Layout | list[Layout] | str] = field(default_factory=dict)
    # The tensors that the model holds or makes itself, by their keys in the graphs.
    data: dict[str, bytes] = field(default_factory=dict)


class Recorder(TorchDispatchMode):
    """Use it under `torch.inference_mode`, where composite ops such as linear arrive whole.

    `module` is the path of the module that is running. With `follows_examples`, what needs no weight is
    computed too, from the inputs' examples. Code may then branch on it, and the graph holds that branch.
    """

    def __init__(self, memory: Memory, follows_examples: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.module = ""
        self._graph = Graph()
        self._memory = memory
        self._translator = Translator()
        self._values: dict[int, _Value] = {}
        self._ids = itertools.count()
        self._states: list[torch.Tensor] = []
        # The values that follow from the inputs or the states, and the constants that were overwritten.
        self._varying: set[Ref] = set()
        self._constants: dict[_Value, Ref] = {}
        self._follows_examples = follows_examples
        self._examples: dict[Ref, torch.Tensor] = {}

    def input(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, example: torch.Tensor | None = None
    ) -> torch.Tensor:
        tensor, ref = self._leaf(shape, dtype)
        if example is not None:
            self._examples[ref] = example
        self._graph.inputs.append(InputSpec(ref.id, name, self._translator.tensor(tensor)))
        return tensor

    def state(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """It starts as zeros, and keeps what the call writes to it."""
        tensor, ref = self._leaf(shape, dtype)
        self._graph.states.append(StateSpec(ref.id, name, "", self._translator.tensor(tensor)))
        self._states.append(tensor)
        return tensor

    def varies(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self._values or self._values[id(tensor)].ref in self._varying

    def finish(self, *outputs: torch.Tensor) -> Graph:
        states = [replace(s, update=self._read(x)) for s, x in zip(self._graph.states, self._states)]
        graph = replace(self._graph, states=states, outputs=[self._read(x) for x in outputs])
        live = graph_edits.live_ids(graph)
        if any(value.ref != first and first.id in live for value, first in self._constants.items()):
            raise Unsupported(HIDDEN_STATE)
        return graph_edits.compacted(graph)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op_name(op)
        if not op._schema.returns and not op._schema.is_mutable:
            return None
        if op is aten.detach_.default:
            return args[0]
        if op is aten._local_scalar_dense.default:
            return self._known(args[0]).item()
        if name not in ops.KEEP_WHOLE and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        if op._schema.is_mutable:
            with self:
                return self._in_place(op, args, kwargs)
        if op is aten.index.Tensor and self._follows_examples:
            args = (args[0], [part for index in args[1] for part in self._without_mask(index)])
        name = copying_name(op)
        layouts = self._layouts(op, name, args, kwargs)
        if isinstance(layouts, str):
            return self._decomposed(op, args, kwargs, f"{name}: {layouts}")
        listed = layouts if isinstance(layouts, list) else [layouts]
        results = [Shell.of(layout.shape, layout.dtype, layout.strides) for layout in listed]
        refs = self._add(name, args, kwargs, len(results))
        for part, (result, ref) in enumerate(zip(results, refs)):
            value = self._values[id(result)] = _Value(result, ref)
            if op.is_view:
                value.base = self._value(args[0])
                value.base_ref = value.base.ref
                value.op, value.args, value.part = op, args[1:], part
        if self._follows_examples:
            self._follow(op, args, kwargs, refs)
        return results if isinstance(layouts, list) else results[0]

    def _example(self, tensor: torch.Tensor) -> torch.Tensor | None:
        ref = self._read(tensor)
        is_constant = not isinstance(tensor, Shell) and ref == self._constants[self._value(tensor)]
        return tensor if is_constant else self._examples.get(ref)

    def _follow(self, op: Any, args: Any, kwargs: dict[str, Any], refs: Sequence[Ref]) -> None:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if all(self._example(x) is not None for x in tensors):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._example, (args, kwargs))
            self._examples.update(zip(refs, pytree.tree_leaves(op(*args, **kwargs))))

    def _known(self, tensor: torch.Tensor) -> torch.Tensor:
        if (example := self._example(tensor)) is None:
            raise Unsupported(f"its code branches on a tensor's values, at {_source_line()}")
        return example

    def _without_mask(self, index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        return self._known(index).nonzero().unbind(1)

    def _layouts(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Layout | list[Layout] | str:
        key = (op, signature(args), signature(list(kwargs.items())))
        if key not in self._memory.results:
            types = self._translator.argument(args, repr)
            named = {key: self._translator.argument(arg, repr) for key, arg in kwargs.items()}
            self._memory.results[key] = ops.refusal(name, types, named) or result_layouts(op, args, kwargs)
        return self._memory.results[key]

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any], refusal: str) -> Any:
        with self:
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and op in torch._decomp.decomposition_table:
                result = torch._decomp.decomposition_table[op](*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported(f"the GPU cannot run {refusal}, at {_source_line()}")
        return result

    def _in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))
        if packet is op.overloadpacket or torch.Tag.inplace_view in op.tags or op.namespace != "aten":
            raise Unsupported(f"the GPU cannot run {op_name(op)}, at {_source_line()}")
        target: torch.Tensor = args[0]
        self._write(self._value(target), packet(*args, **kwargs).to(target.dtype))
        return target

    def _write(self, value: _Value, new: torch.Tensor) -> None:
        if value.base is None:
            value.ref = self._read(new)
            return
        base = value.base.tensor
        if value.op is aten.select.int:
            whole = aten.select_scatter(base, new, *value.args)
        elif value.op is aten.slice.Tensor:
            whole = aten.slice_scatter(base, new, *value.args)
        elif value.op in (aten.transpose.int, aten.t.default):
            whole = value.op(new, *value.args)
        elif value.op is aten.permute.default:
            whole = new.movedim(tuple(range(new.dim())), tuple(value.args[0]))
        elif value.op in _RESHAPES:
            whole = new.reshape(base.shape)
        else:
            raise Unsupported(f"it writes through {op_name(value.op)}, at {_source_line()}")
        self._write(value.base, whole)

    def _read(self, tensor: torch.Tensor) -> Ref:
        value = self._value(tensor)
        if value.base is not None and (base_ref := self._read(value.base.tensor)) != value.base_ref:
            args = (value.base.tensor, *value.args)
            value.ref = self._add(copying_name(value.op), args, {}, value.part + 1)[-1]
            value.base_ref = base_ref
        return value.ref

    def _value(self, tensor: torch.Tensor) -> _Value:
        if id(tensor) not in self._values:
            value = self._values[id(tensor)] = _Value(tensor, self._constant(tensor))
            self._constants[value] = value.ref
        return self._values[id(tensor)]

    def _constant(self, tensor: torch.Tensor) -> Ref:
        kind = self._translator.tensor(tensor)
        if isinstance(tensor, Shell):
            if not (key := tensor.weight):
                raise Unsupported(HIDDEN_STATE)
        else:
            with torch._C._DisableTorchDispatch():
                if not tensor.dim():
                    return self._add("aten.scalar_tensor.default", [tensor.item()], {"dtype": tensor.dtype})[
                        0
                    ]
                raw = contents(tensor).numpy().tobytes()
            key = hashlib.sha256(raw).hexdigest()[:32]
            self._memory.data[key] = raw
        self._graph.constants.append(spec := WeightSpec(next(self._ids), key, kind))
        return Ref(spec.id)

    def _leaf(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, Ref]:
        tensor = Shell.of(shape, dtype)
        ref = Ref(next(self._ids))
        self._values[id(tensor)] = _Value(tensor, ref)
        self._varying.add(ref)
        return tensor, ref

    def _add(self, name: str, args: Any, kwargs: dict[str, Any], count: int = 1) -> list[Ref]:
        positional = tuple(map(self._argument, args))
        named = {key: self._argument(arg) for key, arg in kwargs.items()}
        ids = tuple(itertools.islice(self._ids, count))
        self._graph.nodes.append(node := Node(name, positional, named, ids, self.module, _source_line()))
        refs = [Ref(id) for id in ids]
        if not self._varying.isdisjoint(graph_edits.reads(node)):
            self._varying.update(refs)
        return refs

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._read(value)
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        return self._translator.argument(value, repr)


def _source_line() -> str:
    """The innermost line that is the model's own, without its folder."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    path = frame.f_code.co_filename
    return f"{_file_name(path)}:{frame.f_lineno}: {linecache.getline(path, frame.f_lineno).strip()}"


@functools.cache
def _file_name(path: str) -> str:
    return PureWindowsPath(path).name
