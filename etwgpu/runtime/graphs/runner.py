"""Runs a graph: checks a call's inputs, and chooses the Plan that plays it."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etwgpu.errors import DeviceError, Error, InputError
from etwgpu.ir import sym
from etwgpu.ir.graph import Graph, InputSpec, TensorType
from etwgpu.plan.plan import Options, Plan
from etwgpu.plan.target import Target
from etwgpu.runtime.plan_cache import cached_plan
from etwgpu.runtime.player.player import Argument, Counters, Pending, Player, Result, Timing
from etwgpu.runtime.player.sizes import Outgrown
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.runtime.tensor import DeviceTensor

Outputs = tuple[int, ...] | None


class GraphRunner:
    """Plans and compiles at `prepare`, or at the first call that asks for those outputs."""

    def __init__(
        self, graph: Graph, store: WeightStore, options: Options | None = None, target: Target | None = None
    ) -> None:
        self.graph = graph
        self.store = store
        self.device = store.device
        self.options = options or Options()
        self.target = target or store.device.target
        self._counters = Counters()
        self._players: dict[Outputs, Player] = {}
        self._reach: dict[Outputs, dict[str, int]] = {}
        self._last: Outputs = None
        self._bound: tuple[list[Any] | None, Mapping[str, int]] = None, {}
        self._closed = False

    @property
    def dispatches(self) -> int:
        """How many dispatches the last call ran."""
        return self._counters.dispatches

    @property
    def resizes(self) -> int:
        """How often the sizes were worked out anew."""
        return self._counters.resizes

    @property
    def submits(self) -> int:
        return self._counters.submits

    @property
    def gpu_bytes(self) -> int:
        """Inputs, outputs and activations. Weights and state count in `store.gpu_bytes`."""
        with self.device.use():
            return sum(player.gpu_bytes for player in self._players.values())

    @property
    def plan(self) -> Plan:
        """The plan of the last call, or before any call the one for all outputs."""
        with self.device.use():
            return self._player(self._last).plan

    def prepare(self, outputs: Outputs = None) -> None:
        with self.device.use():
            self._player(outputs)

    def run(
        self, inputs: Sequence[Argument], outputs: Outputs = None, on_device: bool = False
    ) -> list[Result]:
        return self.start(inputs, outputs, keep=on_device, read=not on_device).result()

    def start(
        self, inputs: Sequence[Argument], outputs: Outputs = None, *, keep: bool = False, read: bool = True
    ) -> Pending:
        """Submits a call without waiting for it. The inputs are copied before this returns.

        With `keep`, `Pending.kept` holds the results as DeviceTensors. Without `read`, so does
        `Pending.result()`, and nothing is copied to the host.
        """
        return self._start(inputs, outputs, keep or not read, read, None)

    def profile(self, inputs: Sequence[Argument], outputs: Outputs = None) -> list[Timing]:
        """Runs a call, state updates included, and gives the GPU time of each dispatch."""
        if "timestamp-query" not in self.device.features:
            raise DeviceError(f"{self.device.name} has no timestamp queries, which a profile needs.")
        timings: list[Timing] = []
        self._start(inputs, outputs, False, False, timings).result()
        return timings

    def exercise(self, inputs: Sequence[Argument], seconds: float) -> None:
        """Keeps the GPU busy with this call, and drops the results. An idle GPU lowers its clocks."""
        deadline, running = time.perf_counter() + seconds, self._start(inputs, None, False, False, None)
        while time.perf_counter() < deadline:
            earlier, running = running, self._start(inputs, None, False, False, None)
            earlier.result()
        running.result()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(DeviceError), self.device.use():
            while self._players:
                self._players.popitem()[1].close()
            self.device.driver.finish()

    def _start(
        self,
        inputs: Sequence[Argument],
        outputs: Outputs,
        keep: bool,
        read: bool,
        timings: list[Timing] | None,
    ) -> Pending:
        # Reading takes the other device's lock, so it must come before this one's is held.
        inputs = [
            x.numpy() if isinstance(x, DeviceTensor) and x.device is not self.device else x for x in inputs
        ]
        with self.device.use():
            symbols = self._symbols(inputs)
            while True:
                try:
                    return self._player(outputs).start(inputs, symbols, keep, read, timings)
                except Outgrown as outgrown:
                    self._extend(outputs, outgrown.symbols)
                    if outgrown.changed_state:
                        raise Error(
                            "A size that depends on the data outgrew the plan after the call had begun to "
                            "change the program's state. Reset the program; it now takes this size."
                        ) from None
                    if timings:
                        timings.clear()

    def _symbols(self, inputs: Sequence[Argument]) -> Mapping[str, int]:
        kinds = [
            (x.shape, x.dtype) if isinstance(x, np.ndarray | DeviceTensor) else (x, type(x)) for x in inputs
        ]
        if kinds != self._bound[0]:
            self._bound = kinds, bind(self.graph.inputs, inputs)
        return self._bound[1]

    def _player(self, outputs: Outputs) -> Player:
        self.store.check_open()
        if self._closed:
            raise Error("This program is closed. Load it again.")
        if outputs not in self._players:
            self._players[outputs] = self._make(outputs, self._reach.get(outputs, {}))
        self._last = outputs
        return self._players[outputs]

    def _extend(self, outputs: Outputs, symbols: Mapping[str, int]) -> None:
        """Replaces a plan by one that runs these sizes."""
        if self._reach.get(outputs) == symbols:
            raise DeviceError(f"These sizes are too large for {self.device.name}. Pass smaller inputs.")
        # The old player keeps the weights on the GPU until the new one holds them.
        old, self._players[outputs] = self._players[outputs], self._make(outputs, symbols)
        self._reach[outputs] = dict(symbols)
        old.close()

    def _make(self, outputs: Outputs, reach: Mapping[str, int]) -> Player:
        options = dataclasses.replace(
            self.options,
            outputs=self.options.outputs if outputs is None else outputs,
            size_hints=tuple(sorted({**dict(self.options.size_hints), **reach}.items())),
        )
        plan = cached_plan(self.graph, self.store.data, self.target, options, self.device.compile)
        return Player(plan, self.store, self._counters)


def bind(specs: Sequence[InputSpec], inputs: Sequence[Argument]) -> dict[str, int]:
    """The value of each symbol, if the inputs fit."""
    if len(inputs) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise InputError(f"This program takes {len(specs)} inputs ({names}), but got {len(inputs)}.")
    sizes = [size for spec, value in zip(specs, inputs, strict=True) for size in _sizes(spec, value)]
    symbols: dict[str, int] = {}
    origins: dict[str, str] = {}
    # A derived size, like 2 * n + 1, gives its symbol a value only where no size is the symbol itself.
    for what, size, got in sorted(sizes, key=lambda entry: sym.as_atom(entry[1]) is None):
        if (linear := sym.as_linear(size)) and linear[0].name not in symbols:
            atom, scale, offset = linear
            if not sym.low(size) <= got <= sym.high(size) or (got - offset) % scale:
                fits = f"{sym.low(size)} " + ("or more" if atom.hi > 1 << 60 else f"to {sym.high(size)}")
                fits += f" in steps of {scale}" * (scale != 1)
                raise InputError(
                    f"{what} is {got}, but this file takes {fits}. "
                    "Pass a size in that range, or export again with a wider Dim."
                )
            symbols[atom.name], origins[atom.name] = (got - offset) // scale, f"{what} is {got}"
    for what, size, got in sizes:
        if isinstance(size, int):
            if got != size:
                raise InputError(
                    f"{what} is {got}, but this file takes {size}. "
                    "To vary it, export again with dynamic_shapes."
                )
        elif got != (wanted := sym.evaluate(size, symbols)):
            causes = " and ".join(sorted(origins.get(atom.name, "") for atom in sym.symbols(size)))
            raise InputError(f"{what} is {got}, but it must be {wanted}, since {causes}.")
    return symbols


def _sizes(spec: InputSpec, value: Argument) -> list[tuple[str, sym.Size, int]]:
    """Each size of an input: its name for the caller, what the graph says, and what came."""
    if not isinstance(spec.type, TensorType):
        if not isinstance(value, int | np.integer):
            raise InputError(f"{spec.name}: expected an integer, but got {type(value).__name__}.")
        return [(f"{spec.name}: the value", spec.type, int(value))]
    if not isinstance(value, np.ndarray | DeviceTensor):
        raise InputError(f"{spec.name}: expected a tensor, but got {type(value).__name__}.")
    dtype, shape = spec.type.dtype, spec.type.shape
    if value.dtype != (dtype if isinstance(value, DeviceTensor) else dtype.numpy):
        raise InputError(
            f"{spec.name}: the dtype is {value.dtype}, but this file takes {dtype}. Convert it first."
        )
    if len(value.shape) != len(shape):
        raise InputError(
            f"{spec.name}: the shape is {list(value.shape)}, but this file takes {len(shape)} dimensions."
        )
    return [(f"{spec.name}: dimension {i}", size, value.shape[i]) for i, size in enumerate(shape)]
