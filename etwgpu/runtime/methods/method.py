"""Calls one method of a program."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from etwgpu.errors import FormatError, InputError, Unsupported
from etwgpu.ir.graph import InputSpec, TensorType
from etwgpu.ir.signature import Tree
from etwgpu.ir.sym import Sym
from etwgpu.runtime.graphs.binding import Binder
from etwgpu.runtime.graphs.runner import GraphRunner, Observer
from etwgpu.runtime.methods import arguments, hugging_face
from etwgpu.runtime.methods.arguments import to_host
from etwgpu.runtime.methods.interpreter import Interpreter, Task, Values
from etwgpu.runtime.methods.state import ProgramState
from etwgpu.runtime.methods.steps import MethodSteps
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.tensor import DeviceTensor
from etwgpu.serialization import model


class OutputSelection(NamedTuple):
    """One choice of results: their nesting, their slots, and the tasks that fill those.

    A result that is `owned` can go to the caller without a copy.
    """

    tree: Tree
    results: list[int]
    owned: list[bool]
    tasks: list[Task]
    on_device: bool


class Method:
    """One entry point of a program. Call it as you would call the exported model."""

    def __init__(self, method: model.MethodFile, steps: MethodSteps, shared: ProgramState) -> None:
        self.name = method.code.name
        self.code = method.code
        self.signature = method.signature
        self._steps = steps
        self._shared = shared
        self._interpreter = Interpreter(self.name, self.code.inputs, steps, shared)
        self._selections: dict[tuple[tuple[str | int, ...] | None, bool], OutputSelection] = {}
        # The arguments that export did not fix, by position.
        self._free = {
            i: InputSpec(i, parameter.name, parameter.type)
            for i, parameter in enumerate(self.signature.inputs)
            if isinstance(parameter.type, TensorType | Sym)
        }
        self._binder = Binder(list(self._free.values()))
        self._written = [self.code.inputs.index(slot) for slot in steps.changed]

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
        selection = self._choose(outputs, on_device)
        leaves = arguments.flatten(self.signature, args, kwargs or {})
        return arguments.nest(selection.tree, iter(self._start(leaves, selection)()))

    def map(
        self, batches: Iterable[Any], *, outputs: Sequence[str | int] | None = None, on_device: bool = False
    ) -> Iterator[Any]:
        """Yield the result of each batch in order, and prepare the next one while the GPU works.

        A batch is a tuple of arguments, a mapping of keyword arguments, or the only argument.
        """
        selection = self._choose(outputs, on_device)

        def start(batch: Any) -> Callable[[], list[Any]]:
            named = isinstance(batch, Mapping) and not hugging_face.is_batch(batch)
            args = () if named else batch if isinstance(batch, tuple) else (batch,)
            leaves = arguments.flatten(self.signature, args, batch if named else {})
            return self._start(leaves, selection)

        calls = map(start, batches)
        current = next(calls, None)
        while current:
            failure = None
            try:
                following = next(calls, None)
            except Exception as error:
                following = None
                failure = error
            yield arguments.nest(selection.tree, iter(current()))
            if failure:
                raise failure
            current = following

    def run_flat(self, leaves: Sequence[Any]) -> list[Any]:
        """Like ExecuTorch's runtime, take and return flat lists. Changed inputs lead the results."""
        if len(leaves) != len(self.code.inputs):
            names = ", ".join(parameter.name for parameter in self.signature.inputs)
            raise InputError(
                f"This method takes {len(self.code.inputs)} inputs ({names}), but got {len(leaves)}."
            )
        results = self._start(leaves, self._choose(None, False))()
        return [leaves[position] for position in self._written] + results

    @property
    def executables(self) -> list[GraphRunner]:
        """The graphs that run on the GPU, for tools that print or profile their plans."""
        return [variant for runner in self._interpreter.runners.values() for variant in runner.variants]

    @property
    def sole_executable(self) -> GraphRunner:
        """For tools that need the whole method as one graph, with its arguments as the inputs."""
        steps = self._steps.steps
        runner = self._interpreter.runners.get(0)
        if (
            len(steps) == 1
            and isinstance(runner, GraphRunner)
            and set(steps[0].inputs) <= set(self.code.inputs)
        ):
            return runner
        left = ", ".join(dict.fromkeys(omission.op for omission in self.signature.omissions))
        cause = f"; left out: {left}" if left else ""
        raise Unsupported(f"Method {self.name!r} is not one graph from etwgpu.export{cause}.")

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
        self._interpreter.prepare()

    def _choose(self, outputs: Sequence[str | int] | None, on_device: bool) -> OutputSelection:
        if isinstance(outputs, str | int):
            outputs = (outputs,)
        chosen = None if outputs is None else tuple(outputs)
        if (chosen, on_device) not in self._selections:
            self._selections[chosen, on_device] = self._selection(chosen, on_device)
        return self._selections[chosen, on_device]

    def _selection(self, chosen: tuple[str | int, ...] | None, on_device: bool) -> OutputSelection:
        tree = self.signature.results
        results = self._steps.results
        if chosen is not None:
            keys = tuple(dict.fromkeys(chosen))
            parts = [_select(tree, results, key) for key in keys]
            tree = Tree("record", tuple(part for part, _ in parts), keys)
            results = [slot for _, slots in parts for slot in slots]
        fresh = self._interpreter.fresh_slots()
        owned = [slot in fresh and slot not in results[:i] for i, slot in enumerate(results)]
        tasks = self._interpreter.tasks(results, on_device, every_step=chosen is None)
        return OutputSelection(tree, results, owned, tasks, on_device)

    def _start(self, leaves: Sequence[Any], selection: OutputSelection) -> Callable[[], list[Any]]:
        """Begins a call, and gives the function that waits for its results."""
        inputs = list(map(arguments.convert, self.signature.inputs, leaves))
        self._binder.symbols([inputs[position] for position in self._free])
        for position in self._written:
            arguments.check_written(self.signature.inputs, leaves, position)
        values, pending = self._interpreter.start(selection.tasks, inputs)
        if pending and all(selection.owned) and not self._written:
            return lambda: self._results(pending, leaves, values, selection)
        results = self._results(pending, leaves, values, selection)
        return lambda: results

    def _results(
        self, pending: Pending | None, leaves: Sequence[Any], values: Values, selection: OutputSelection
    ) -> list[Any]:
        dtypes = self._interpreter.dtypes
        if pending:
            pending.result()
        wrap = arguments.to_torch if any(map(arguments.is_torch, leaves)) else arguments.to_numpy
        results = []
        for slot, owned in zip(selection.results, selection.owned):
            value = values[slot]
            if slot in dtypes and not (selection.on_device and isinstance(value, DeviceTensor) and owned):
                value = to_host(value)
                if not isinstance(value, np.ndarray) or value.dtype != dtypes[slot].numpy:
                    raise FormatError(f"Method {self.name!r} does not compute the results that it declares.")
                if selection.on_device:
                    value = arguments.to_device(self._shared.store.device, value, dtypes[slot])
                else:
                    value = wrap(value if owned else value.copy(), dtypes[slot])
            results.append(value)
        # One changed input may now hold the old value of another.
        news = [np.array(to_host(values[slot])) for slot in self._steps.changed]
        for position, slot, new in zip(self._written, self._steps.changed, news):
            arguments.overwrite(leaves[position], new, dtypes[slot])
        return results


def _select(tree: Tree, slots: list[int], key: str | int) -> tuple[Tree, list[int]]:
    """The part of the results that `key` names, and its slots."""
    paths = list(tree.paths())
    path = str(key)
    if isinstance(key, int) and -len(tree.children) <= key < len(tree.children):
        path = str((tree.keys or range(len(tree.children)))[key])
    found = {"0": tree} if tree.kind == "leaf" else dict(tree.parts())
    if path not in found:
        names = ", ".join(name or "0" for name in paths)
        raise InputError(f"outputs: there is no result {key!r}. This method returns: {names}.")
    inside = [not name or name == path or name.startswith(path + ".") for name in paths]
    return found[path], [slot for slot, wanted in zip(slots, inside) if wanted]
