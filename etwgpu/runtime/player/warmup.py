"""Gets a Plan ready to play: compiles its shaders, uploads its weights and runs its setup."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from etwgpu.errors import InputError
from etwgpu.ir import sym
from etwgpu.plan.plan import Buffer, Dispatch, Plan, Port
from etwgpu.runtime.gpu.driver import Binding, Commands, Driver, GPUBuffer, Launch, Pipeline, Usage
from etwgpu.runtime.player.sizes import clamp_i32, fault_message, grid
from etwgpu.runtime.player.uploads import Uploader
from etwgpu.runtime.player.weights import WeightStore

# Setup waits for the GPU after this much, so that a model is never there twice, raw and packed.
BATCH_BYTES = 64 << 20
SHARED = ("weight", "state", "derived")


def prepare(plan: Plan, store: WeightStore) -> tuple[dict[int, GPUBuffer], dict[int, Pipeline]]:
    """The weights, states and derived buffers that calls use, and their pipelines, by position."""
    steps = [step for step in plan.steps if isinstance(step, Dispatch)]
    steps += [step for stage in plan.undo for step in stage]
    used = {i for user in (*steps, *plan.outputs) if isinstance(user, Dispatch | Port) for i in user.buffers}
    kept = {i for i in used if plan.buffers[i].kind in SHARED}
    names = {i: _name(plan.buffers[i]) for i in range(len(plan.buffers))}
    held = {i: buffer for i, name in names.items() if (buffer := store.derived.get(name)) is not None}
    setup = _needed(plan, {i for i in kept if plan.buffers[i].kind == "derived"}, set(held))
    compiling = {
        step.shader: store.device.compile(plan.shaders[step.shader], bool(step.params))
        for step in (*setup, *steps)
    }
    driver = store.device.driver
    uploader = Uploader(driver)

    def hold(positions: Iterable[int]) -> None:
        specs = {i: plan.buffers[i] for i in sorted(positions) if i not in held}
        stored = {i: spec for i, spec in specs.items() if spec.kind in ("weight", "state")}
        held.update(zip(stored, store.get(list(stored.values()), uploader), strict=True))
        held.update({i: driver.buffer(_nbytes(spec)) for i, spec in specs.items() if i not in stored})

    hold(i for i in kept if plan.buffers[i].kind != "derived")
    last_use = {i: step for step in setup for i in step.buffers}
    status = [i for i in last_use if plan.buffers[i].kind == "status"]
    for batch in _batches(plan, setup, set(held)):
        hold({i for step in batch for i in step.buffers})
        _run(driver, [(step, compiling[step.shader].result()) for step in batch], held)
        for step in batch:
            for i in set(step.buffers).difference(kept, status):
                if last_use[i] is step:
                    del held[i]
        driver.finish()
    for i in status:
        driver.read(held[i], words := np.empty(16, np.uint8))
        if message := fault_message(plan, words, {}):
            raise InputError(message)
    hold(kept)
    buffers = {i: held[i] for i in kept}
    store.derived.update({names[i]: buffers[i] for i in kept if plan.buffers[i].kind == "derived"})
    return buffers, {step.shader: compiling[step.shader].result() for step in steps}


def _name(spec: Buffer) -> Hashable:
    return (spec.key, spec.offset, spec.nbytes) if spec.kind == "derived" and spec.key else object()


def _nbytes(spec: Buffer) -> int:
    return sym.evaluate(spec.nbytes, {})


def _batches(plan: Plan, setup: Sequence[Dispatch], existing: set[int]) -> Iterator[list[Dispatch]]:
    """Each ends once its new buffers take `BATCH_BYTES`."""
    batch: list[Dispatch] = []
    nbytes = 0
    for step in setup:
        batch.append(step)
        nbytes += sum(_nbytes(plan.buffers[i]) for i in set(step.buffers) - existing)
        existing.update(step.buffers)
        if nbytes >= BATCH_BYTES:
            yield batch
            batch = []
            nbytes = 0
    if batch:
        yield batch


def _run(driver: Driver, steps: Iterable[tuple[Dispatch, Pipeline]], held: Mapping[int, GPUBuffer]) -> None:
    launches: list[Launch] = []
    for step, pipeline in steps:
        bindings: list[Binding] = [(held[i], 0, held[i].size) for i in step.buffers]
        if step.params:
            params = clamp_i32([sym.evaluate(size, {}) for size in step.params])
            uniform = driver.buffer(params.nbytes, Usage.UNIFORM)
            driver.write(uniform, 0, params)
            bindings.append((uniform, 0, uniform.size))
        if (groups := sym.evaluate(step.groups, {})) > 0:
            launches.append((pipeline, driver.group(pipeline.layout, bindings), *grid(groups)))
    driver.run(Commands(launches=launches))


def _needed(plan: Plan, wanted: set[int], existing: set[int]) -> Sequence[Dispatch]:
    """The setup dispatches that lead to the `wanted` buffers, given those that exist already."""
    wanted = wanted - existing
    needed = []
    for step in reversed(plan.setup):
        written = (
            i for i, write in zip(step.buffers, plan.shaders[step.shader].writes, strict=True) if write
        )
        if wanted.intersection(written):
            needed.append(step)
            wanted |= set(step.buffers) - existing
    return needed[::-1]
