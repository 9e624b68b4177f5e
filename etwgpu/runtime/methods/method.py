"""Calls one method of a program."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from etwgpu.errors import Error, FormatError, InputError, Unsupported
from etwgpu.ir.graph import Graph, InputSpec, Ref, TensorType
from etwgpu.ir.signature import Tree
from etwgpu.ir.sym import Sym
from etwgpu.runtime.graphs.learned_shapes import Observer, ShapeLearningRunner
from etwgpu.runtime.graphs.runner import GraphRunner, Outputs, bind
from etwgpu.runtime.methods import arguments, cpu, scalars
from etwgpu.runtime.methods.arguments import to_host
from etwgpu.runtime.methods.steps import HOST_ONLY, GpuStep, HostStep, Jump, MethodSteps, Step
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.runtime.tensor import DeviceTensor
from etwgpu.serialization import checks, model, pte


@dataclass
class ProgramState:
    """What the methods of a program have in common. `dispatches` and `cpu_ops` are of the last call."""

    store: WeightStore
    make: Callable[[Graph], GraphRunner]
    lock: RLock = field(default_factory=RLock)
    host_state: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    dispatches: int = 0
    cpu_ops: Sequence[str] = ()
    observer: Observer | None = None


class OutputSelection(NamedTuple):
    """How one choice of results is computed. For each step: its outputs, their slots, where they stay."""

    tree: Tree
    results: list[int]
    steps: list[tuple[Step, Any, Outputs, list[int], bool]]
    owned: list[bool]


class Method:
    """One entry point of a program. Call it as you would call the exported model."""

    def __init__(self, method: model.MethodFile, schedule: MethodSteps, shared: ProgramState) -> None:
        self.name, self.code, self.signature = method.code.name, method.code, method.signature
        self._inputs, self._schedule, self._shared = method.code.inputs, schedule, shared
        self._dtypes = {
            i: s.type.dtype for i, s in enumerate(schedule.slots) if isinstance(s, pte.TensorSlot)
        }
        self._has_f64 = any(dtype in HOST_ONLY for dtype in self._dtypes.values())
        stored = [s for i, s in enumerate(schedule.slots) if getattr(s, "key", "") or i in schedule.states]
        self._stored_shapes = [slot.type.shape for slot in stored]
        self._runners = [self._runner(step) for step in schedule.steps]
        self._routes: dict[Any, OutputSelection] = {}
        self._checked: list[Any] | None = None
        self._host_states = {i: s for i, s in schedule.states.items() if s.type.dtype in HOST_ONLY}
        read = {*schedule.results, *self._host_states, *(i for step in schedule.steps for i in step.inputs)}
        self._initial = {slot: self._stored(slot) for slot in read.difference(self._inputs)}

    def __repr__(self) -> str:
        return f"<Method {self.name}({', '.join(map(str, self.signature.arguments.keys))})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        outputs: Sequence[str | int] | None = None,
        on_device: bool = False,
    ) -> Any:
        """Call the method with more control.

        Args:
            outputs: Compute only these results, each given by its position or its name, like "logits"
                or "hidden_states.2". They come back in a mapping with attribute and index access.
            on_device: Leave the results on the GPU, as `DeviceTensor`s for another call.
        """
        if not isinstance(args, list | tuple):
            args = (args,)
        route = self._choose(outputs, on_device)
        leaves = arguments.flatten(self.signature, args, kwargs or {})
        return arguments.nest(route.tree, iter(self._start(leaves, route, on_device)()))

    def map(
        self, batches: Iterable[Any], *, outputs: Sequence[str | int] | None = None, on_device: bool = False
    ) -> Iterator[Any]:
        """Yield the result of each batch in order, and prepare the next one while the GPU works.

        A batch is a tuple of arguments, a mapping of keyword arguments, or the only argument.
        """
        route = self._choose(outputs, on_device)

        def start(batch: Any) -> Callable[[], list[Any]]:
            named = isinstance(batch, Mapping)
            args = () if named else batch if isinstance(batch, tuple) else (batch,)
            leaves = arguments.flatten(self.signature, args, batch if named else {})
            return self._start(leaves, route, on_device)

        calls = map(start, batches)
        current = next(calls, None)
        while current:
            failure = None
            try:
                following = next(calls, None)
            except Exception as error:
                following, failure = None, error
            yield arguments.nest(route.tree, iter(current()))
            if failure:
                raise failure
            current = following

    def run_flat(self, leaves: Sequence[Any]) -> list[Any]:
        """Like ExecuTorch's runtime, take and return flat lists. Changed inputs lead the results."""
        if len(leaves) != len(self._inputs):
            names = ", ".join(parameter.name for parameter in self.signature.inputs)
            raise InputError(
                f"This method takes {len(self._inputs)} inputs ({names}), but got {len(leaves)}."
            )
        results = self._start(leaves, self._choose(None, False), False)()
        return [leaves[self._inputs.index(slot)] for slot in self._schedule.changed] + results

    @property
    def executables(self) -> list[GraphRunner]:
        """The graphs that run on the GPU, for tools that print or profile their plans."""
        found = [
            list(r.variants.values()) if isinstance(r, ShapeLearningRunner) else r for r in self._runners if r
        ]
        return list(checks.flat(found))

    @property
    def sole_executable(self) -> GraphRunner:
        """For tools that need the whole method as one graph, with its arguments as the inputs."""
        steps, runner = self._schedule.steps, next(iter(self._runners), None)
        if len(steps) != 1 or not isinstance(runner, GraphRunner) or set(steps[0].inputs) - set(self._inputs):
            left = ", ".join(dict.fromkeys(omission.op for omission in self.signature.omissions))
            raise Unsupported(
                f"Method {self.name!r} is not one graph from etwgpu.export{left and '; left out: '}{left}."
            )
        return runner

    def observe(self, observer: Observer, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        """A call that shows `observer` each graph and its inputs, just before the GPU runs it."""
        with self._shared.lock:
            self._shared.observer = observer
            try:
                return self.run(args, kwargs)
            finally:
                self._shared.observer = None

    def prepare(self) -> None:
        """Plan and compile each graph whose sizes do not have to be learned from a call."""
        for step, runner in zip(self._schedule.steps, self._runners):
            slots = [self._schedule.slots[slot] for slot in step.inputs]
            known = all(isinstance(slot, pte.TensorSlot) and not slot.dynamic for slot in slots)
            if runner and (known or isinstance(runner, GraphRunner)):
                runner.prepare()

    def _runner(self, step: Step) -> GraphRunner | ShapeLearningRunner | None:
        if not isinstance(step, GpuStep):
            return None
        return (
            ShapeLearningRunner(step.graph, self._shared.make)
            if step.bounded
            else self._shared.make(step.graph)
        )

    def _stored(self, slot: int) -> Any:
        value = self._schedule.slots[slot]
        if not isinstance(value, pte.TensorSlot):
            return value
        kind, state = value.type, self._schedule.states.get(slot)
        key, shape = state.key if state else value.key, tuple(map(int, kind.shape))
        if key:
            data = self._shared.store.data(key)[: checks.nbytes(kind)]
            return np.frombuffer(data, kind.dtype.numpy).reshape(shape)
        if state or 0 in shape:
            checks.stored(kind)
            return np.broadcast_to(np.zeros((), kind.dtype.numpy), shape)
        return None

    def _choose(self, outputs: Sequence[str | int] | None, on_device: bool) -> OutputSelection:
        chosen = None if outputs is None else (outputs,) if isinstance(outputs, str | int) else tuple(outputs)
        return self._routes.get((chosen, on_device)) or self._route(chosen, on_device)

    def _route(self, chosen: tuple[str | int, ...] | None, on_device: bool) -> OutputSelection:
        schedule, tree, results = self._schedule, self.signature.results, self._schedule.results
        if chosen is not None:
            keys = tuple(dict.fromkeys(chosen))
            parts = [_select(tree, results, key) for key in keys]
            tree = Tree("record", tuple(part for part, _ in parts), keys)
            results = [slot for _, slots in parts for slot in slots]
        needed = {*results, *schedule.changed, *self._host_states}
        for_gpu = set(results if on_device else ())
        jumps = any(isinstance(step, Jump) for step in schedule.steps)
        if jumps:
            needed.update(slot for step in schedule.steps for slot in step.inputs)
            for_gpu.update(slot for step in schedule.steps if not _reads_data(step) for slot in step.inputs)
        steps: list[tuple[Step, Any, Outputs, list[int], bool]] = []
        for step, runner in zip(reversed(schedule.steps), reversed(self._runners)):
            positions = tuple(i for i, slot in enumerate(step.outputs) if slot in needed)
            updates = isinstance(step, GpuStep) and any(state.update for state in step.graph.states)
            if positions or updates or jumps or chosen is None:
                slots = [step.outputs[i] for i in positions]
                some = None if len(slots) == len(step.outputs) else positions
                steps.append((step, runner, some, slots, not for_gpu.isdisjoint(slots)))
                needed.update(step.inputs)
                for_gpu.update(step.inputs if isinstance(step, GpuStep) else ())
        fresh = {slot for step in schedule.steps if isinstance(step, GpuStep) for slot in step.outputs}
        fresh -= {
            *self._host_states,
            *(slot for s in schedule.steps if isinstance(s, HostStep) for slot in s.outputs),
        }
        owned = [slot in fresh and slot not in results[:i] for i, slot in enumerate(results)]
        self._routes[chosen, on_device] = route = OutputSelection(tree, results, steps[::-1], owned)
        return route

    def _start(
        self, leaves: Sequence[Any], route: OutputSelection, on_device: bool
    ) -> Callable[[], list[Any]]:
        """Begins a call, and gives the function that waits for its results."""
        shared, parameters = self._shared, self.signature.inputs
        inputs = list(map(arguments.convert, parameters, leaves))
        self._check(inputs, leaves)
        values = self._initial | dict(zip(self._inputs, inputs))
        shared.store.device.use()  # After a fork, the lock below might never be released.
        with shared.lock:
            shared.store.check_open()
            shared.version += 1
            for slot, state in self._host_states.items():
                values[slot] = shared.host_state.get(state.name, values[slot])
            pending = self._execute(route, values)
            for slot, state in self._host_states.items():
                shared.host_state[state.name] = np.array(to_host(values[slot]))
        if pending and all(route.owned) and not self._schedule.changed:
            return lambda: self._results(pending, leaves, values, route, on_device)
        results = self._results(pending, leaves, values, route, on_device)
        return lambda: results

    def _results(
        self,
        pending: Pending | None,
        leaves: Sequence[Any],
        values: dict[int, Any],
        route: OutputSelection,
        on_device: bool,
    ) -> list[Any]:
        shared, dtypes = self._shared, self._dtypes
        if pending:
            pending.result()
        wrap = arguments.to_torch if any(map(arguments.is_torch, leaves)) else arguments.to_numpy
        results = []
        for slot, owned in zip(route.results, route.owned):
            value = values[slot]
            if slot in dtypes and not (on_device and isinstance(value, DeviceTensor) and owned):
                value = to_host(value)
                if not isinstance(value, np.ndarray) or value.dtype != dtypes[slot].numpy:
                    raise FormatError(f"Method {self.name!r} does not compute the results that it declares.")
                if on_device:
                    value = arguments.to_device(shared.store.device, value, dtypes[slot])
                else:
                    value = wrap(value if owned else value.copy(), dtypes[slot])
            results.append(value)
        # One changed input may now hold the old value of another.
        news = [(slot, np.array(to_host(values[slot]))) for slot in self._schedule.changed]
        for slot, new in news:
            arguments.overwrite(leaves[self._inputs.index(slot)], new, dtypes[slot])
        return results

    def _check(self, inputs: list[Any], leaves: Sequence[Any]) -> None:
        kinds = [
            (x.shape, x.dtype) if isinstance(x, np.ndarray | DeviceTensor) else (type(x), x) for x in inputs
        ]
        if kinds != self._checked:
            pairs = [
                (p, x) for p, x in zip(self.signature.inputs, inputs) if isinstance(p.type, TensorType | Sym)
            ]
            bind([InputSpec(0, p.name, p.type) for p, _ in pairs], [x for _, x in pairs])  # type: ignore[arg-type]
            self._checked = kinds
        for slot in self._schedule.changed:
            leaf = leaves[position := self._inputs.index(slot)]
            if isinstance(leaf, np.generic) or (isinstance(leaf, np.ndarray) and not leaf.flags.writeable):
                name = self.signature.inputs[position].name
                raise InputError(
                    f"{name}: the model writes to this argument, but it is read-only. Pass a copy."
                )

    def _execute(self, route: OutputSelection, values: dict[int, Any]) -> Pending | None:
        """If the last step is still running, the arrays that it gave are filled by its `result()`."""
        steps, position, dispatches, pending = route.steps, 0, 0, None
        cpu_ops: dict[str, None] = {}
        rounds: dict[int, int] = {}
        while position < len(steps):
            step, runner, outputs, slots, keep = steps[position]
            position += 1
            if isinstance(step, GpuStep):
                inputs = [values[slot] for slot in step.inputs]
                if narrowed := self._has_f64 and self._narrows(step):
                    inputs = [_converted(x, spec.type) for x, spec in zip(inputs, step.graph.inputs)]
                if self._shared.observer and not step.bounded:
                    self._shared.observer(runner, inputs)
                if step.bounded:
                    results = runner.run(inputs, outputs, keep, self._shared.observer)
                elif position < len(steps) or self._has_f64:
                    results = runner.run(inputs, outputs, keep)
                else:
                    pending = runner.start(inputs, outputs, keep=keep, read=not keep)
                    results = pending.results
                if narrowed:
                    kinds = [getattr(self._schedule.slots[slot], "type", None) for slot in slots]
                    results = list(map(_converted, results, kinds))
                values.update(zip(slots, results))
                dispatches += (runner.current if step.bounded else runner).dispatches
            elif isinstance(step, HostStep):
                values.update(zip(step.outputs, self._on_host(step, values)))
                if step.torch:
                    cpu_ops[step.node.op] = None
            elif np.all(to_host(values[step.inputs[0]])):
                rounds.pop(position, None)
            else:
                rounds[position] = count = rounds.get(position, 0) + (step.target < position)
                if count and count >= self._longest(values):
                    raise FormatError(f"A loop in method {self.name!r} does not end.")
                position = step.target
        self._shared.dispatches, self._shared.cpu_ops = dispatches, list(cpu_ops)
        return pending

    def _longest(self, values: dict[int, Any]) -> int:
        """The most rounds of any loop, since ExecuTorch's loops run over some tensor's first dimension."""
        shapes = [getattr(value, "shape", ()) for value in values.values()]
        return max((int(shape[0]) for shape in shapes + self._stored_shapes if shape), default=0)

    def _narrows(self, step: GpuStep) -> bool:
        """Whether a delegate takes or gives float64, which it then computes in float32."""
        return any(self._dtypes.get(slot) in HOST_ONLY for slot in (*step.inputs, *step.outputs))

    def _on_host(self, step: HostStep, values: dict[int, Any]) -> list[Any]:
        node = step.node

        def resolve(value: Any) -> Any:
            if not isinstance(value, Ref):
                return [resolve(item) for item in value] if isinstance(value, list | tuple) else value
            found, dtype = values.get(value.id), self._dtypes.get(value.id)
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


def _reads_data(step: Step) -> bool:
    return isinstance(step, Jump) or (
        isinstance(step, HostStep) and (step.torch or step.node.op == scalars.APPEND)
    )


def _converted(value: Any, kind: Any) -> Any:
    if not isinstance(kind, TensorType) or value.dtype in (kind.dtype, kind.dtype.numpy):
        return value
    with np.errstate(over="ignore"):
        return to_host(value).astype(kind.dtype.numpy)


def _select(tree: Tree, slots: list[int], key: str | int) -> tuple[Tree, list[int]]:
    """The part of the results that `key` names, and its slots."""
    whole, paths = tree, list(tree.paths())
    path = str(key)
    if isinstance(key, int) and -len(tree.children) <= key < len(tree.children):
        path = str((tree.keys or range(len(tree.children)))[key])
    found = {"0": tree} if tree.kind == "leaf" else dict(tree.parts())
    if path not in found:
        names = ", ".join(name or "0" for name in whole.paths())
        raise InputError(f"outputs: there is no result {key!r}. This method returns: {names}.")
    inside = [not name or name == path or name.startswith(path + ".") for name in paths]
    return found[path], [slot for slot, wanted in zip(slots, inside) if wanted]
