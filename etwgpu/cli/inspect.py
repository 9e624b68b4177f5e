"""Shows what a .pte holds: methods, shapes and bounds, memory, and what is not delegated. Needs no GPU."""

import argparse
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etwgpu import planner
from etwgpu.cli import common
from etwgpu.cli.remedies import remedy
from etwgpu.errors import DeviceError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.graph import TensorType
from etwgpu.plan.plan import Dispatch, Options, Port
from etwgpu.plan.target import Target
from etwgpu.planner.explain import Explainer
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.runtime.methods.interpreter import undo_of
from etwgpu.runtime.methods.steps import GpuStep, HostStep, MethodSteps
from etwgpu.serialization import checks, model, pte

_ACTIVATIONS = ("input", "output", "scratch")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a .pte file")
    common.data_option(parser)
    common.device_option(parser)
    parser.add_argument("--ops", action="store_true", help="also count the ops on the GPU")
    parser.add_argument(
        "--ir", action="store_true", help="also print the tensors after each of the planner's passes"
    )
    parser.add_argument("--shaders", action="store_true", help="also print the WGSL")


def run(args: argparse.Namespace) -> None:
    file = model.read(args.program, args.data)
    planned = steps_of(file)
    device, target = _device(args.device)
    methods = {
        name: _describe(file, name, planned[name], target, args)
        for name in common.progress(list(planned), "methods")
    }
    nbytes = args.program.stat().st_size
    lines = [f"{args.program}: {common.size(nbytes)}, planned for {device}"]
    for name, method in methods.items():
        lines += ["", name, common.table(_rows(method, args.ops), indent=2)]
        for part in (*method.get("ir", ()), *method.get("shaders", ())):
            lines += ["", f"// {name}: {part['title']}", part["text"]]
    common.emit(
        args, {"file": str(args.program), "bytes": nbytes, "device": device, "methods": methods}, *lines
    )


def _device(wanted: str | None) -> tuple[str, Target]:
    """Kernels differ between devices, so the plans are those that a call would play here."""
    try:
        device = get_device(wanted)
    except DeviceError:
        if wanted:
            raise
        return "WebGPU's default limits", Target()
    return device.name, device.target


@dataclass
class _Planned:
    """What a method's graphs come to."""

    dispatches: int = 0
    activation_bytes: sym.Size = 0
    copied_states: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    # By slot, the results whose shapes are in terms of the method's own sizes.
    results: dict[int, Any] = field(default_factory=dict)
    ir: list[dict[str, str]] = field(default_factory=list)
    shaders: list[dict[str, str]] = field(default_factory=list)


def _plan(file: model.Model, name: str, schedule: MethodSteps, target: Target, with_ir: bool) -> _Planned:
    method = file.methods[name]
    planned = _Planned()
    given = dict(zip(method.code.inputs, method.signature.inputs))
    graphs = {position: step for position, step in enumerate(schedule.steps) if isinstance(step, GpuStep)}
    for number, (position, step) in enumerate(graphs.items()):
        options = Options(undo=undo_of(schedule, position))
        explainer = Explainer()
        try:
            plan = planner.plan(step.graph, file.data, target, options, watch=explainer if with_ir else None)
        except Unsupported as error:
            # The bounds of a stock file need not fit each other.
            if not step.bounded:
                planned.problems["a delegate"] = str(error)
            continue
        steps = [s for s in plan.steps if isinstance(s, Dispatch)]
        planned.dispatches += sum(sym.typical(s.groups) > 0 for s in steps)
        planned.activation_bytes += sym.total(b.nbytes for b in plan.buffers if b.kind in _ACTIVATIONS)
        planned.copied_states += plan.copied_states
        for after, text in explainer.texts.items():
            planned.ir.append({"title": f"graph {number} after {after}", "text": text})
        for shader, label in {s.shader: s.label for s in (*plan.setup, *steps)}.items():
            title = f"graph {number}, shader {shader}: {label}"
            planned.shaders.append({"title": title, "text": plan.shaders[shader].source})
        specs = zip(step.inputs, step.graph.inputs)
        if not step.bounded and all(slot in given and given[slot].type == spec.type for slot, spec in specs):
            planned.results |= dict(zip(step.outputs, plan.outputs))
    return planned


def _describe(
    file: model.Model, name: str, schedule: MethodSteps, target: Target, args: argparse.Namespace
) -> dict[str, Any]:
    method = file.methods[name]
    signature = method.signature
    graphs = [step.graph for step in schedule.steps if isinstance(step, GpuStep)]
    sizes = checks.flat(p.type.shape if isinstance(p.type, TensorType) else p.type for p in signature.inputs)
    atoms = [atom for size in sizes if isinstance(size, sym.Sym) for atom in sym.symbols(size)]
    names = {atom: f"s{i}" for i, atom in enumerate(dict.fromkeys(atoms))}

    def dimension(size: sym.Size) -> int | str:
        if isinstance(size, int):
            return size
        known = sym.symbols(size) <= names.keys()
        return str(sym.substitute(size, lambda a: sym.symbol(names[a], a.lo, a.hi))) if known else "?"

    def typed(label: str, kind: Any) -> dict[str, Any]:
        if isinstance(kind, pte.TensorSlot):
            return typed(label, kind.type) | ({"shape": ["?"] * len(kind.type.shape)} if kind.dynamic else {})
        if isinstance(kind, TensorType | Port):
            return {"name": label, "dtype": kind.dtype.name, "shape": list(map(dimension, kind.shape))}
        return {"name": label, "value": dimension(kind) if isinstance(kind, sym.Sym) else kind}

    planned = _plan(file, name, schedule, target, args.ir)
    results = {slot: schedule.slots[slot] for slot in schedule.results} | planned.results
    cannot_run = schedule.missing | planned.problems
    left_out = [(each.op, each.reason) for each in signature.omissions] + list(cannot_run.items())
    bounded = all(atom.hi < sym.INT64_MAX for atom in names)
    return {
        "inputs": [typed(p.name, p.type) for p in signature.inputs],
        "results": [
            typed(path or "0", results[i]) for path, i in zip(signature.results.paths(), schedule.results)
        ],
        "sizes": {n: {"min": a.lo, "max": a.hi if a.hi < sym.INT64_MAX else None} for a, n in names.items()},
        "delegates": [
            call.backend for call in method.code.instructions if isinstance(call, pte.DelegateCall)
        ],
        "precision": graphs[0].precision if graphs else "f32",
        "ops": dict(Counter(node.op for graph in graphs for node in graph.nodes).most_common()),
        "dispatches": planned.dispatches,
        "weight_bytes": sum(
            {c.key: checks.nbytes(c.type) for graph in graphs for c in graph.constants}.values()
        ),
        "state_bytes": sum(
            {s.name: checks.nbytes(s.type) for graph in graphs for s in graph.states}.values()
        ),
        "copied_states": planned.copied_states,
        "activation_bytes": {
            "typical": sym.typical(planned.activation_bytes),
            "max": sym.high(planned.activation_bytes) if bounded else None,
        },
        "not_delegated": [vars(omission) for omission in signature.omissions],
        "cpu_ops": sorted(
            {step.node.op for step in schedule.steps if isinstance(step, HostStep) and step.torch}
        ),
        "cannot_run": cannot_run,
        "remedies": list(dict.fromkeys(filter(None, (remedy(*pair) for pair in left_out)))),
        **({"ir": planned.ir} if args.ir else {}),
        **({"shaders": planned.shaders} if args.shaders else {}),
    }


def _rows(method: dict[str, Any], with_ops: bool) -> list[tuple[str, str]]:
    def typed(entry: dict[str, Any]) -> str:
        kind = (
            f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]" if "dtype" in entry else entry["value"]
        )
        return f"{entry['name']}: {kind}"

    def bounds(name: str, low: int, high: int | None) -> str:
        return f"{name}: {low} or more" if high is None else f"{name}: {low} to {high}"

    typical, most = method["activation_bytes"].values()
    growth = "" if most in (None, typical) else f", and {common.size(most)} at the bounds"
    omitted: dict[str, list[dict[str, Any]]] = {}
    for omission in method["not_delegated"]:
        omitted.setdefault(f"{omission['op']}: {omission['reason']}", []).append(omission)
    sections = {
        "Inputs": list(map(typed, method["inputs"])),
        "Results": list(map(typed, method["results"])),
        "Sizes": [bounds(name, *limits.values()) for name, limits in method["sizes"].items()],
        "Delegates": [f"{count} of {name}" for name, count in Counter(method["delegates"]).items()]
        or ["none"],
        "On the GPU": [
            f"{sum(method['ops'].values())} ops in {method['dispatches']} dispatches, {method['precision']}"
        ],
        "Ops": [f"{count:4} {op}" for op, count in method["ops"].items() if with_ops],
        "Weights": [common.size(method["weight_bytes"])],
        "State": [common.size(method["state_bytes"])] if method["state_bytes"] else [],
        "Copied at each call": method["copied_states"],
        "Activations": [common.size(typical) + (" at typical sizes" if method["sizes"] else "") + growth],
        "Not delegated": [
            f"{what}; {len(nodes)} of them, the first at "
            + f"{nodes[0]['module']} {nodes[0]['source']}".strip()
            for what, nodes in omitted.items()
        ],
        "On the CPU": method["cpu_ops"],
        "Cannot run": [f"{op}: {reason}" for op, reason in method["cannot_run"].items()],
        "Remedies": method["remedies"],
    }
    return [("" if i else title, line) for title, lines in sections.items() for i, line in enumerate(lines)]
