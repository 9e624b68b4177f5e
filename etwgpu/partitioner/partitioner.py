"""Which nodes go to the GPU, and why the others do not."""

import collections
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.passes.executorch_prim_ops_registry import is_sym_op
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from etwgpu import ops
from etwgpu.backend.aliases import without_aliases
from etwgpu.backend.from_sympy import remember_ranges
from etwgpu.backend.nodes import calls, graphs, located, op_name, origin, resolved, unwrapped
from etwgpu.backend.preprocess import METHOD, Settings, WgpuBackend
from etwgpu.backend.quantization import packing
from etwgpu.backend.signature import PartitionedMethod
from etwgpu.errors import ExportError
from etwgpu.ir.signature import Omission, Signature
from etwgpu.partitioner import (
    branches,
    checked_ops,
    data_sizes,
    dynamic_sizes,
    exact_scalars,
    grouping,
    state,
    strides,
)
from etwgpu.partitioner.judge import Judge
from etwgpu.serialization import checks

_log = logging.getLogger("etwgpu")
_TAG = "delegation_tag"
_NOT_OPS = ("getitem", "executorch_call_delegate", "cond", "map_impl", "scan", "while_loop")
_BLOCKED = "it is on the block list"
_NOT_ALLOWED = "it is not on the allow list"


class WgpuPartitioner(Partitioner):  # type: ignore[misc]
    """Delegates to the GPU every node that the op registry accepts.

    Args:
        precision: "f32", or "f16" to store and compute float32 tensors as float16 where that is safe.
        allow: If given, only these ops are delegated: op objects, or names such as "aten.add.Tensor"
            or, for all its overloads, "aten.add". Size arithmetic is always allowed.
        block: Ops that must run on the CPU, given like `allow`.
        narrow_f64: Compute float64 in float32 on the GPU, instead of exactly on the CPU.
        data_file: Put the weights in `<data_file>.ptd` instead of the .pte.

    Attributes:
        omissions: Every node left out so far, with its op, reason, module and source line.
    """

    def __init__(
        self,
        *,
        precision: str = "f32",
        allow: Iterable[Any] | None = None,
        block: Iterable[Any] = (),
        narrow_f64: bool = False,
        data_file: str | None = None,
    ) -> None:
        super().__init__()
        if precision not in checks.PRECISIONS:
            raise ExportError(f"precision is {precision!r}, but must be 'f32' or 'f16'.")
        self.settings = Settings(precision, narrow_f64, data_file or "")
        self.allow = None if allow is None else _names(allow)
        self.block = _names(block)
        self.omissions: list[Omission] = []
        self.methods: list[PartitionedMethod] = []
        self._verdicts: dict[Any, str | None] = {}

    @property
    def signatures(self) -> list[Signature]:
        return [method.own_signature for method in self.methods]

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Rewrites what torch or ExecuTorch would get wrong. `to_edge` does not call this."""
        remember_ranges(exported_program)
        program = without_aliases(exported_program)
        program = branches.with_lifted_constants(program)
        program = strides.with_plain_strides(program)
        program = data_sizes.with_plain_bounds(program)
        program = state.with_every_write(program)
        program = checked_ops.with_plain_inverses(program)
        program = dynamic_sizes.without_splits(program)
        whole, _ = self.ops_to_not_decompose(program)
        program = exact_scalars.with_exact_scalars(program, whole)
        return data_sizes.with_stand_ins(program, whole)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        judge = Judge(self.settings.narrow_f64, self._verdicts)
        whole = {
            name: op for name in sorted(ops.KEEP_WHOLE) if (op := resolved(name)) and not self._barred(name)
        }

        def accepted(node: Node) -> bool:
            if node.target in checked_ops.CHECKED:
                return True
            return op_name(node.target) in whole and self._refusal(node, judge) is None

        nodes = calls(ep.graph_module)
        verdicts = collections.defaultdict(set)
        for node in nodes:
            if op_name(node.target) in whole:
                verdicts[op_name(node.target)].add(accepted(node))
        kept = [op for name, op in whole.items() if verdicts[name] != {False}]
        # Only where they occur: ExecuTorch asks again at the end, and then wants all of these delegated.
        kept += [op for op in checked_ops.CHECKED if any(node.target is op for node in nodes)]
        # A filter costs ExecuTorch two more traces of the model, so give one only where it matters.
        return kept, accepted if {True, False} in verdicts.values() else None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        program = exported_program
        checked_ops.check_effects(program)
        state.check_writes(program)
        strides.check_strides(program)
        dynamic_sizes.free_split_sizes(program)
        dynamic_sizes.warn_of_fixed(program)
        state.rename_arguments(program)
        exact_scalars.widen_operands(program)
        judge = Judge(self.settings.narrow_f64, self._verdicts)
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
        stored = {node: spec.target for node, spec in specs if spec.kind in state.STORED}
        packing.check_scales(program.graph, {})
        groups: list[list[Node]] = []
        omissions = []
        for graph in graphs(program.graph_module):
            found, reasons = grouping.delegates(graph, set(stored), lambda node: self._refusal(node, judge))
            groups += found
            for node, reason in reasons.items():
                _check_emittable(node, reason)
                name = unwrapped(node)[0]
                if name not in _NOT_OPS:
                    omissions.append(
                        Omission(name, reason, *origin(node), reason in (_BLOCKED, _NOT_ALLOWED))
                    )
                    _log.info("%s stays outside the delegate: %s", name, reason)
        self.omissions += omissions

        spec = DelegationSpec(WgpuBackend.__name__, self.settings.compile_specs())
        for number, group in enumerate(groups):
            for node in group:
                node.meta[_TAG] = f"wgpu{number}"
        _tag_stored(program, stored)
        self.methods.append(PartitionedMethod(program, tuple(omissions), delegated=bool(groups)))
        if groups:
            groups[0][0].meta[METHOD] = self.methods[-1]
        self._check_names()
        return PartitionResult(program, {f"wgpu{number}": spec for number in range(len(groups))})

    def _check_names(self) -> None:
        """Methods find a buffer that they share by its name, which only a delegate can carry."""
        latest = self.methods[-1]
        for other in self.methods[:-1]:
            shared = (latest.written | other.written) & set(latest.used) & set(other.used)
            if shared and not (latest.delegated and other.delegated):
                raise ExportError(
                    f"Two methods share the buffer {min(shared)!r}, but one of them has nothing to delegate, "
                    f"so the file cannot say that. Use etwgpu.export, or copy into it from a .clone()."
                )

    def _barred(self, name: str) -> str | None:
        spellings = {name, name.rpartition(".")[0]}
        if spellings & self.block:
            return _BLOCKED
        sizes_only = "." not in name or name.startswith(("aten.sym_", "aten._assert"))
        return (
            _NOT_ALLOWED if self.allow is not None and not sizes_only and not spellings & self.allow else None
        )

    def _refusal(self, node: Node, judge: Judge) -> str | None:
        name = unwrapped(node)[0]
        if name in _NOT_OPS:
            return "it is control flow or another delegate"
        return self._barred(name) or judge.refusal(node)


def _check_emittable(node: Node, reason: str) -> None:
    """Outside a delegate, ExecuTorch has only some of Python's arithmetic. It drops assertions there."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    name = op_name(node.target)
    if (
        is_number
        and "." not in name
        and name not in _NOT_OPS
        and not is_sym_op(node.target)
        and _is_needed(node)
    ):
        raise ExportError(
            f"{located(node)}ExecuTorch cannot compute {name} of a dynamic number "
            f"outside a delegate, and this one stays outside: {reason}. Compute it on a tensor, as in "
            f"torch.scalar_tensor(n) ** 0.5, or with only +, -, *, /, //, %, int, round and math.ceil."
        )


def _is_needed(node: Node) -> bool:
    if node.op == "output" or isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
        return True
    return any(map(_is_needed, node.users))


def _names(given: Iterable[Any]) -> frozenset[str]:
    names = set()
    for op in [given] if isinstance(given, str) else given:
        packet = getattr(op, "_qualified_op_name", None) if not hasattr(op, "_overloadname") else None
        name = (op if isinstance(op, str) else packet or op_name(op)).replace("::", ".")
        if name not in ops.names() and not ("." in name and resolved(name)):
            raise ExportError(f"{op!r} is not an op. Name one like 'aten.add' or 'aten.add.Tensor'.")
        names.add(name)
    return frozenset(names)


def _tag_stored(program: ExportedProgram, stored: dict[Node, Any]) -> None:
    """Hand each weight and buffer to the one delegate that uses it.

    The rest stay in the .pte, where the runtime finds them and binds them to their delegates.
    """
    results = list(checks.flat(program.graph.output_node().args))
    specs = zip(results, program.graph_signature.output_specs, strict=True)
    updates = {spec.target: node for node, spec in specs if spec.kind == OutputKind.BUFFER_MUTATION}
    for node, target in stored.items():
        parties = set(node.users)
        update = updates.get(target)
        if update is not None:
            parties |= {update, *(user for user in update.users if user.op != "output")}
            node.meta["et_init_buffer"] = True
        tags = {party.meta.get(_TAG) for party in parties}
        # ExecuTorch cannot hand over a buffer whose new value is also a result.
        if (
            node.users
            and len(tags) == 1
            and None not in tags
            and (update is None or results.count(update) == 1)
        ):
            node.meta[_TAG] = tags.pop()
