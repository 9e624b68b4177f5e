"""Describes a program to the player: each method's steps, with a Plan for each graph."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, TensorType
from etwgpu.ir.size_table import SizeTable
from etwgpu.plan.codec import Json, to_json
from etwgpu.plan.plan import Options, Plan
from etwgpu.plan.target import MatrixShape, Target
from etwgpu.runtime.methods import scalars
from etwgpu.runtime.methods.steps import HOST_ONLY, GpuStep, HostStep, Jump, MethodSteps
from etwgpu.runtime.plan_cache import Data, cached_plan
from etwgpu.serialization import model, pte

VERSION = 2
# JavaScript's numbers hold integers below this exactly.
EXACT = 2**53
_DEFAULTS = Target(browser=True)
_FAST = replace(_DEFAULTS, f16=True, packed_dot=True, subgroup=4, max_workgroup_bytes=32 << 10)
# A site cannot measure its visitor's GPU. One with such cores usually has many.
_LARGE = replace(_FAST, subgroup=32, max_workgroup_bytes=48 << 10).measured(cores=128, flops_per_byte=16)
_MATRICES = (MatrixShape("f16", "f32", 16, 16, 16, 32), MatrixShape("i8", "i32", 16, 16, 32, 32))
# In the order of preference. All have one binding size, and so they cut the weights alike.
TARGETS = {
    "software": replace(_DEFAULTS, software=True),
    "matrices": replace(_LARGE, matrices=_MATRICES),
    "large": _LARGE,
    "fast": _FAST,
    "f16": replace(_DEFAULTS, f16=True),
    "portable": _DEFAULTS,
}


def refuse_host_work(schedules: Mapping[str, MethodSteps]) -> None:
    steps = [step for schedule in schedules.values() for step in schedule.steps if isinstance(step, HostStep)]
    names = {step.node.op for step in steps if step.node.op not in (scalars.MOVE, scalars.ITEM)}
    names.update(op for schedule in schedules.values() for op in schedule.missing)
    if names:
        raise Unsupported(
            f"A browser runs only GPU work, but these ops need the CPU: {', '.join(sorted(names))}."
        )
    tensors = [
        slot for schedule in schedules.values() for slot in schedule.slots if isinstance(slot, pte.TensorSlot)
    ]
    if any(tensor.type.dtype in HOST_ONLY for tensor in tensors):
        raise Unsupported("A browser has no float64. Export a model that takes and gives float32.")


def describe(method: model.MethodFile, schedule: MethodSteps, graphs: list[tuple[Graph, Options]]) -> Json:
    """A step that runs a graph has its position in `graphs`, which gains them."""

    def step(one: GpuStep | HostStep | Jump) -> Json:
        ends = {"inputs": one.inputs, "outputs": one.outputs}
        if isinstance(one, GpuStep):
            # A later step may fail, and then the player undoes this one too.
            graphs.append((one.graph, Options(undo="faults" if one is schedule.steps[-1] else "always")))
            return {"graph": len(graphs) - 1, **ends}
        if isinstance(one, Jump):
            return {"target": one.target, **ends}
        return {"item": one.node.op == scalars.ITEM, **ends}

    signature = method.signature
    inputs = method.code.inputs
    written = {*inputs, *(slot for one in schedule.steps for slot in one.outputs)}
    read = {*schedule.results, *(slot for one in schedule.steps for slot in one.inputs)}
    given = [
        (slot, p) for slot, p in zip(inputs, signature.inputs) if isinstance(p.type, TensorType | sym.Sym)
    ]
    fixed = {slot: p.type for slot, p in zip(inputs, signature.inputs) if (slot, p) not in given}
    return {
        "inputs": interface([InputSpec(slot, p.name, p.type) for slot, p in given]),  # type: ignore[arg-type]
        "outputs": [
            {"name": name or "output", "slot": slot, "dtype": _dtype(schedule.slots[slot])}
            for name, slot in zip(signature.results.paths(), schedule.results)
        ],
        "changed": schedule.changed,
        "stored": [[slot, _stored(schedule.slots[slot])] for slot in read - written]
        + [[slot, {"value": value}] for slot, value in fixed.items()],
        "steps": list(map(step, schedule.steps)),
    }


def describe_graph(graph: Graph, graphs: list[tuple[Graph, Options]]) -> Json:
    """A method that is just this graph. Its calls may overlap, so one that fails is not undone."""
    graphs.append((graph, Options(undo="never")))
    inputs = [spec.id for spec in graph.inputs]
    outputs = [max(inputs) + 1 + n for n in range(len(graph.outputs))]
    return {
        "inputs": interface(graph.inputs),
        "outputs": [
            {"name": f"output{n or ''}", "slot": slot, "dtype": None} for n, slot in enumerate(outputs)
        ],
        "changed": [],
        "stored": [],
        "steps": [{"graph": len(graphs) - 1, "inputs": inputs, "outputs": outputs}],
    }


def _dtype(value: Any) -> DType | None:
    return value.type.dtype if isinstance(value, pte.TensorSlot) else None


def _stored(value: Any) -> Json:
    if not isinstance(value, pte.TensorSlot):
        return {"value": value}
    return {"key": value.key, "dtype": value.type.dtype, "shape": value.type.shape}


def interface(inputs: list[InputSpec]) -> Json:
    """What inputs must be. A size is a row of `rows`, and one that gives a symbol its value has `binds`."""
    table = SizeTable()

    def size(n: sym.Size) -> Json:
        linear = sym.as_linear(n)
        binds = linear and [linear[0].name, *linear[1:]]
        return {
            "row": table.add(n),
            "range": [sym.low(n), sym.high(n)],
            # These two are for display, so they are plain numbers.
            "min": max(sym.low(n), 1 - EXACT),
            "max": sym.high(n) if sym.high(n) < EXACT else None,
            "binds": binds,
        }

    def one(spec: InputSpec) -> Json:
        kind = spec.type
        dtype, shape = (kind.dtype, kind.shape) if isinstance(kind, TensorType) else (None, (kind,))
        return {"name": spec.name, "slot": spec.id, "dtype": dtype, "sizes": list(map(size, shape))}

    return {"list": list(map(one, inputs)), "rows": table.rows}


def plans(graphs: list[tuple[Graph, Options]], data: Data, target: Target) -> tuple[list[Json], Json]:
    """The plan of each graph, and what a device needs for them."""
    made = [_plan(graph, data, target, options) for graph, options in graphs]
    shaders = [shader for plan in made for shader in plan.shaders]
    needs = {
        "features": sorted({feature for shader in shaders for feature in shader.features}),
        "language": sorted({extension for shader in shaders for extension in shader.extensions}),
        "limits": {"maxComputeWorkgroupStorageSize": target.max_workgroup_bytes},
        "subgroup": target.subgroup,
        "matrices": [shape._asdict() for shape in target.matrices],
        "fallback": target.software,
    }
    described = []
    for (graph, _), plan in zip(graphs, made):
        plan.shaders = [replace(s, source=re.sub(r"(?m)^ +|^ *//.*\n", "", s.source)) for s in plan.shaders]
        described.append(to_json(plan) | {"interface": interface(graph.inputs)})
    return described, needs


def _plan(graph: Graph, data: Data, target: Target, options: Options) -> Plan:
    """The player cannot plan again, so this one reaches the largest declared sizes if it can."""
    plan = cached_plan(graph, data, target, options)
    largest = {atom.name: atom.hi for guard in plan.guards for atom in sym.symbols(guard) if atom.hi < 2**31}
    if not all(sym.evaluate(guard, largest) for guard in plan.guards):
        with contextlib.suppress(Unsupported):
            return cached_plan(
                graph, data, target, replace(options, size_hints=tuple(sorted(largest.items())))
            )
    return plan
