"""Runs a graph: chooses the Plan that plays a call, or has it made."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from etwgpu.errors import DeviceError, Error
from etwgpu.ir.graph import Graph
from etwgpu.plan.plan import Options, Plan
from etwgpu.plan.target import Target
from etwgpu.runtime.graphs.binding import Binder
from etwgpu.runtime.plan_cache import cached_plan
from etwgpu.runtime.player.player import Argument, Counters, Pending, Player, Result, Timing, UndoLog
from etwgpu.runtime.player.sizes import Outgrown
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.runtime.tensor import DeviceTensor

# The positions of the graph's outputs to compute, or None for all.
Outputs: TypeAlias = tuple[int, ...] | None
Observer: TypeAlias = Callable[["GraphRunner", list[Any]], None]


class Runner(abc.ABC):
    """What a method needs of a graph."""

    # Whether `prepare` has to guess the sizes.
    learns_shapes = False

    @property
    @abc.abstractmethod
    def dispatches(self) -> int:
        """How many dispatches the last call ran."""

    @property
    @abc.abstractmethod
    def variants(self) -> list["GraphRunner"]:
        """The runners that hold its plans."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Plans and compiles."""

    @abc.abstractmethod
    def start(
        self,
        inputs: Sequence[Argument],
        outputs: Outputs = None,
        *,
        keep: bool = False,
        read: bool = True,
        undo_log: UndoLog | None = None,
        observer: Observer | None = None,
    ) -> Pending:
        """Submits a call. The inputs are copied before this returns.

        With `keep`, `Pending.kept` holds the results as DeviceTensors. Without `read`, so does
        `Pending.result()`, and nothing is copied to the host. `observer` first sees the graph and its
        inputs. See `Player.start` for `undo_log`, and for the calls that are waited for.
        """


class GraphRunner(Runner):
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
        self._size_hints: dict[Outputs, dict[str, int]] = {}
        self._last: Outputs = None
        self._binder = Binder(graph.inputs)
        self._closed = False

    @property
    def dispatches(self) -> int:
        return self._counters.dispatches

    @property
    def variants(self) -> list["GraphRunner"]:
        return [self]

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
        self,
        inputs: Sequence[Argument],
        outputs: Outputs = None,
        *,
        keep: bool = False,
        read: bool = True,
        undo_log: UndoLog | None = None,
        observer: Observer | None = None,
    ) -> Pending:
        if observer:
            self.prepare(outputs)
            observer(self, list(inputs))
        return self._start(inputs, outputs, keep or not read, read, undo_log=undo_log)

    def profile(self, inputs: Sequence[Argument], outputs: Outputs = None) -> list[Timing]:
        """Runs a call, state updates included, and gives the GPU time of each dispatch."""
        if "timestamp-query" not in self.device.features:
            raise DeviceError(f"{self.device.name} has no timestamp queries, which a profile needs.")
        timings: list[Timing] = []
        self._start(inputs, outputs, False, False, timings).result()
        return timings

    def exercise(self, inputs: Sequence[Argument], seconds: float) -> None:
        """Keeps the GPU busy with this call, and drops the results. An idle GPU lowers its clocks."""
        deadline = time.perf_counter() + seconds
        running = self._start(inputs, None, False, False)
        while time.perf_counter() < deadline:
            earlier, running = running, self._start(inputs, None, False, False)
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
        timings: list[Timing] | None = None,
        undo_log: UndoLog | None = None,
    ) -> Pending:
        # Reading takes the other device's lock, so it must come before this one's is held.
        inputs = [
            x.numpy() if isinstance(x, DeviceTensor) and x.device is not self.device else x for x in inputs
        ]
        with self.device.use():
            symbols = self._binder.symbols(inputs)
            while True:
                try:
                    return self._player(outputs).start(inputs, symbols, keep, read, timings, undo_log)
                except Outgrown as outgrown:
                    self._extend(outputs, outgrown.symbols)
                    if outgrown.changed_state:
                        raise Error(
                            "A size that depends on the data outgrew the plan after the call had begun to "
                            "change the program's state. Reset the program; it now takes this size."
                        ) from None
                    if timings:
                        timings.clear()

    def _player(self, outputs: Outputs) -> Player:
        self.store.check_open()
        if self._closed:
            raise Error("This program is closed. Load it again.")
        if outputs not in self._players:
            self._players[outputs] = self._make(outputs, self._size_hints.get(outputs, {}))
        self._last = outputs
        return self._players[outputs]

    def _extend(self, outputs: Outputs, symbols: Mapping[str, int]) -> None:
        """Replaces a plan by one that runs these sizes."""
        if self._size_hints.get(outputs) == symbols:
            raise DeviceError(f"These sizes are too large for {self.device.name}. Pass smaller inputs.")
        # The old player keeps the weights on the GPU until the new one holds them.
        old = self._players[outputs]
        self._players[outputs] = self._make(outputs, symbols)
        self._size_hints[outputs] = dict(symbols)
        old.close()

    def _make(self, outputs: Outputs, size_hints: Mapping[str, int]) -> Player:
        options = dataclasses.replace(
            self.options,
            outputs=self.options.outputs if outputs is None else outputs,
            size_hints=tuple(sorted({**dict(self.options.size_hints), **size_hints}.items())),
        )
        plan = cached_plan(self.graph, self.store.data, self.target, options, self.device.compile)
        return Player(plan, self.store, self._counters)
