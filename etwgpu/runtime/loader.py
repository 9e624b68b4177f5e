"""Makes the methods of a program: first all that needs no GPU, and then the rest."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from etwgpu.errors import Error, FormatError, Unsupported
from etwgpu.ir.graph import Graph
from etwgpu.plan.plan import Options
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.methods import cpu
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.runtime.methods.method import Method
from etwgpu.runtime.methods.state import ProgramState, Undo
from etwgpu.runtime.methods.steps import MethodSteps
from etwgpu.runtime.methods.verdicts import Verdicts
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.serialization import model
from etwgpu.serialization.pte import Source


def read(
    source: Source, data: Source | Sequence[Source] | None
) -> tuple[model.Model, dict[str, MethodSteps]]:
    """The file and the steps of its methods, if every op in it can be run."""
    verdicts = Verdicts()
    file = model.read(source, data, is_checked=verdicts.accepts_blob)
    try:
        steps = steps_of(file, verdicts)
    except FormatError as error:
        raise FormatError(
            f"Cannot load {source if isinstance(source, str) else 'this data'}: {error}."
        ) from error
    verdicts.save()
    if missing := {op: why for method in steps.values() for op, why in method.missing.items()}:
        remedy = "Import the module that defines them before loading; the commands take --import MODULE."
        if not cpu.has_torch():
            remedy += " With torch installed, ops outside a delegate can run on the CPU."
        listed = "".join(f"\n  {op}: {reason}" for op, reason in sorted(missing.items()))
        raise Unsupported(f"The GPU cannot run these ops:{listed}\n{remedy}")
    return file, steps


def state(
    file: model.Model, device: Device, seed: int | None, tune: bool, target: Target, tuning: Mapping[str, Any]
) -> ProgramState:
    """The arguments are those of `load`."""
    limits = {name: value for name, value in tuning.items() if name in {f.name for f in fields(Target)}}
    try:
        options = Options(**{name: value for name, value in tuning.items() if name not in limits})
    except TypeError as error:
        raise Error(f"load() {str(error).partition(' ')[2]}.") from None
    target = replace(target, **limits)
    store = WeightStore(device, file.data, seed, file.part)

    def make(undo: Undo, graph: Graph) -> GraphRunner:
        chosen = options if "undo" in tuning else replace(options, undo=undo)
        if tune:
            from etwgpu.runtime.graphs import tuner

            chosen = tuner.tuned(graph, store, chosen, target)
        return GraphRunner(graph, store, chosen, target)

    return ProgramState(store, lambda undo: functools.partial(make, undo))


def methods(file: model.Model, steps: Mapping[str, MethodSteps], shared: ProgramState) -> dict[str, Method]:
    return {name: Method(file.methods[name], steps[name], shared) for name in steps}
