"""Runs the steps of a method over its slots. A call that raises leaves the program's state as it was."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from etwgpu.errors import Error, FormatError, InputError
from etwgpu.ir.graph import Ref, TensorType
from etwgpu.runtime.graphs.learned_shapes import ShapeLearningRunner
from etwgpu.runtime.graphs.runner import Outputs, Runner
from etwgpu.runtime.methods import arguments, cpu, scalars
from etwgpu.runtime.methods.arguments import to_host
from etwgpu.runtime.methods.state import ProgramState, Undo
from etwgpu.runtime.methods.steps import HOST_ONLY, GpuStep, HostStep, Jump, MethodSteps, Step
from etwgpu.runtime.player.player import Pending, UndoLog
from etwgpu.serialization import checks, pte

# What each slot holds: an array, a DeviceTensor, a number, or any constant of the file.
Values: TypeAlias = dict[int, Any]


class Task(NamedTuple):
    """A step, with the outputs that are wanted of it, their slots, and whether they stay on the GPU."""

    position: int
    step: Step
    outputs: Outputs
    slots: list[int]
    keep: bool


class Interpreter:
    def __init__(self, name: str, inputs: list[int], method: MethodSteps, shared: ProgramState) -> None:
        self._name = name
        self._inputs = inputs
        self._method = method
        self._shared = shared
        tensors = {i: slot for i, slot in enumerate(method.slots) if isinstance(slot, pte.TensorSlot)}
        self.dtypes = {i: tensor.type.dtype for i, tensor in tensors.items()}
        self._stored_shapes = [t.type.shape for i, t in tensors.items() if t.key or i in method.states]
        self._host_states = {i: s for i, s in method.states.items() if s.type.dtype in HOST_ONLY}
        self._looped = _looped(method)
        graphs = {i: step for i, step in enumerate(method.steps) if isinstance(step, GpuStep)}
        self.runners = {i: self._runner(i, step) for i, step in graphs.items()}
        # The delegates that take or give float64, which they then compute in float32.
        self._narrowing = {
            i
            for i, step in graphs.items()
            if any(self.dtypes.get(slot) in HOST_ONLY for slot in (*step.inputs, *step.outputs))
        }
        read = {*method.results, *self._host_states, *(i for step in method.steps for i in step.inputs)}
        self._initial = {slot: self._stored(slot) for slot in read.difference(inputs)}

    def _runner(self, position: int, step: GpuStep) -> Runner:
        make = self._shared.maker(undo_of(self._method, position))
        return ShapeLearningRunner(step.graph, make) if step.bounded else make(step.graph)

    def _stored(self, slot: int) -> Any:
        value = self._method.slots[slot]
        if not isinstance(value, pte.TensorSlot):
            return value
        kind = value.type
        state = self._method.states.get(slot)
        key = state.key if state else value.key
        shape = tuple(map(int, kind.shape))
        if key:
            data = self._shared.store.data(key)[: checks.nbytes(kind)].toreadonly()
            return np.frombuffer(data, kind.dtype.numpy).reshape(shape)
        if state or 0 in shape:
            checks.stored(kind)
            return np.broadcast_to(np.zeros((), kind.dtype.numpy), shape)
        return None

    def prepare(self) -> None:
        """Plans and compiles each graph whose sizes do not have to be learned from a call."""
        for position, runner in self.runners.items():
            tensors = map(self._method.tensor, self._method.steps[position].inputs)
            if not runner.learns_shapes or all(tensor and not tensor.dynamic for tensor in tensors):
                runner.prepare()

    def tasks(self, results: Sequence[int], on_device: bool, every_step: bool) -> list[Task]:
        """What it takes to fill these slots and to update the state."""
        steps = self._method.steps
        needed = {*results, *self._method.changed, *self._host_states}
        for_gpu = set(results if on_device else ())
        jumps = any(isinstance(step, Jump) for step in steps)
        if jumps:
            needed.update(slot for step in steps for slot in step.inputs)
            for_gpu.update(slot for step in steps if not _reads_data(step) for slot in step.inputs)
        tasks: list[Task] = []
        for position, step in reversed(list(enumerate(steps))):
            wanted = tuple(i for i, slot in enumerate(step.outputs) if slot in needed)
            if wanted or _updated_states(step) or jumps or every_step:
                slots = [step.outputs[i] for i in wanted]
                outputs = None if len(slots) == len(step.outputs) else wanted
                tasks.append(Task(position, step, outputs, slots, not for_gpu.isdisjoint(slots)))
                needed.update(step.inputs)
                if isinstance(step, GpuStep):
                    for_gpu.update(step.inputs)
        return tasks[::-1]

    def fresh_slots(self) -> set[int]:
        """The slots whose values each call makes anew, and that nothing else holds."""
        steps = self._method.steps
        fresh = {slot for step in steps if isinstance(step, GpuStep) for slot in step.outputs}
        passed_on = {slot for step in steps if isinstance(step, HostStep) for slot in step.outputs}
        return fresh - passed_on - set(self._host_states)

    def start(self, tasks: Sequence[Task], inputs: Sequence[Any]) -> tuple[Values, Pending | None]:
        """If the last step is still running, the arrays that it gave are filled by its `result()`."""
        shared = self._shared
        values = self._initial | dict(zip(self._inputs, inputs))
        undo_log: UndoLog = []
        shared.store.device.use()  # After a fork, the lock below might never be released.
        with shared.lock:
            shared.store.check_open()
            shared.version += 1
            for slot, state in self._host_states.items():
                values[slot] = shared.host_state.get(state.name, values[slot])
            try:
                pending = self._execute(tasks, values, undo_log)
                # Else `map` would go on to change the state after a call that failed.
                if pending and (undo_log or self._host_states or pending.decides_state):
                    pending.result()
                if self._host_states:
                    states = self._host_states.items()
                    shared.host_state |= {state.name: np.array(to_host(values[i])) for i, state in states}
            except BaseException:
                for undo in reversed(undo_log):
                    undo()
                raise
        return values, pending

    def _execute(self, tasks: Sequence[Task], values: Values, undo_log: UndoLog) -> Pending | None:
        pending = None
        dispatches = 0
        cpu_ops: dict[str, None] = {}
        rounds: dict[int, int] = {}
        copied: set[str] = set()
        at = 0
        while at < len(tasks):
            task = tasks[at]
            step = task.step
            at += 1
            if isinstance(step, GpuStep):
                if task.position in self._looped and (names := _updated_states(step) - copied):
                    undo_log.append(self._shared.store.snapshot(names))
                    copied |= names
                pending = self._on_gpu(task, step, values, undo_log)
                if at < len(tasks):
                    pending.result()
                dispatches += self.runners[task.position].dispatches
            elif isinstance(step, HostStep):
                values.update(zip(step.outputs, self._on_host(step, values)))
                if step.torch:
                    cpu_ops[step.node.op] = None
            elif np.all(to_host(values[step.inputs[0]])):
                rounds.pop(at, None)
            else:
                if step.target < at:
                    rounds[at] = rounds.get(at, 0) + 1
                    if rounds[at] >= self._longest(values):
                        raise FormatError(f"A loop in method {self._name!r} does not end.")
                at = step.target
        self._shared.dispatches = dispatches
        self._shared.cpu_ops = list(cpu_ops)
        return pending

    def _on_gpu(self, task: Task, step: GpuStep, values: Values, undo_log: UndoLog) -> Pending:
        inputs = [values[slot] for slot in step.inputs]
        narrows = task.position in self._narrowing
        if narrows:
            inputs = [_converted(x, spec.type) for x, spec in zip(inputs, step.graph.inputs)]
        pending = self.runners[task.position].start(
            inputs,
            task.outputs,
            keep=task.keep,
            read=not task.keep,
            undo_log=undo_log if len(self._method.steps) > 1 else None,
            observer=self._shared.observer,
        )
        results = pending.results
        if narrows:
            kinds = [tensor and tensor.type for tensor in map(self._method.tensor, task.slots)]
            results = list(map(_converted, pending.result(), kinds))
        values.update(zip(task.slots, results))
        return pending

    def _longest(self, values: Values) -> int:
        """The most rounds of any loop, since ExecuTorch's loops run over some tensor's first dimension."""
        shapes = [getattr(value, "shape", ()) for value in values.values()]
        return max((int(shape[0]) for shape in shapes + self._stored_shapes if shape), default=0)

    def _on_host(self, step: HostStep, values: Values) -> list[Any]:
        node = step.node

        def resolve(value: Any) -> Any:
            if not isinstance(value, Ref):
                return [resolve(item) for item in value] if isinstance(value, list | tuple) else value
            found, dtype = values.get(value.id), self.dtypes.get(value.id)
            if dtype and step.torch and found is not None:
                return to_host(found), dtype
            return arguments.to_numpy(to_host(found), dtype) if dtype and node.op == scalars.ITEM else found

        try:
            if not step.torch:
                return [scalars.FUNCTIONS[node.op](*resolve(node.args))]
            results = cpu.run(node.op, resolve(node.args), {k: resolve(v) for k, v in node.kwargs.items()})
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{node.op} failed with these inputs: {error}") from error
        if len(results) < len(step.outputs):
            raise Error(f"{node.op} gave {len(results)} results instead of {len(step.outputs)}.")
        return results


def undo_of(method: MethodSteps, position: int) -> Undo:
    """When the plan of that step must be able to take back its writes."""
    if position in _looped(method):
        # A plan can take back only its latest call, so the states are copied before the loop.
        return "never"
    return "always" if position < len(method.steps) - 1 else "faults"


def _looped(method: MethodSteps) -> set[int]:
    loops = [range(step.target, i) for i, step in enumerate(method.steps) if isinstance(step, Jump)]
    return {position for loop in loops for position in loop}


def _updated_states(step: Step) -> set[str]:
    return {s.name for s in step.graph.states if s.update} if isinstance(step, GpuStep) else set()


def _reads_data(step: Step) -> bool:
    if isinstance(step, HostStep):
        return step.torch or step.node.op == scalars.APPEND
    return isinstance(step, Jump)


def _converted(value: Any, kind: object) -> Any:
    if not isinstance(kind, TensorType) or value.dtype in (kind.dtype, kind.dtype.numpy):
        return value
    with np.errstate(over="ignore"):
        return to_host(value).astype(kind.dtype.numpy)
