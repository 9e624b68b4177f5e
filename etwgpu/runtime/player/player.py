"""Plays one Plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import DeviceError, Error, InputError
from etwgpu.ir import sym
from etwgpu.plan.plan import Dispatch, Plan, Port
from etwgpu.runtime.gpu.driver import (
    BindGroup,
    Binding,
    Bytes,
    Commands,
    Copy,
    Launch,
    Layout,
    Pipeline,
    Usage,
)
from etwgpu.runtime.player import loans
from etwgpu.runtime.player.sizes import MAX_GROUPS, Outgrown, Sizing, Submit, fault_message, grid
from etwgpu.runtime.player.transfers import Piece, Span, Transfer, roomy
from etwgpu.runtime.player.warmup import SHARED, prepare
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.runtime.tensor import DeviceTensor, copies

Argument: TypeAlias = "NDArray[Any] | DeviceTensor | int"
Result: TypeAlias = "NDArray[Any] | DeviceTensor | int | float | bool | None"
# Functions that take back a call's changes to the states, to be called last first.
UndoLog: TypeAlias = list[Callable[[], None]]

# Buffers are sized for the bounds at once if together they then take no more than this.
SENSIBLE_BYTES = 64 << 20
IDLE_TRANSFERS = 3
STATUS_BYTES = 16
# A call is not sealed if running it in vain would take a larger copy of its states.
PRESERVED_BYTES = 512 << 20


@dataclass
class Counters:
    # Of the last call.
    dispatches: int = 0
    # Since the start.
    resizes: int = 0
    submits: int = 0


@dataclass(frozen=True)
class Timing:
    """One dispatch of a profiled call, with its sizes at their live values."""

    dispatch: Dispatch
    seconds: float
    groups: int
    flops: int
    traffic: int


class Pending:
    """A call that the GPU may still be running. Dropping it discards its results and faults.

    `kept` has the results of a call started with `keep=True`. They can feed another call at once.
    """

    def __init__(self, player: "Player", symbols: Mapping[str, int], transfer: Transfer) -> None:
        self.kept: list[Result] = []
        self.results: list[Result] = []
        # Where the transfer's downloads go. The status is the first, if the plan has faults.
        self.downloads: list[Bytes] = []
        self._transfer: Transfer | None = transfer
        self._player = player
        self._symbols = symbols
        self._failure: Error | None = None

    @property
    def decides_state(self) -> bool:
        """Whether the call changes a state, and may yet turn out to have failed."""
        return self._player.can_fault and self._player.writes_state

    def result(self) -> list[Result]:
        """Waits for the call."""
        player = self._player
        with player.device.use():
            if self._transfer is not None:
                transfer, self._transfer = self._transfer, None
                self._failure = Error("This call was interrupted. Start it again.")
                try:
                    transfer.receive(self.downloads)
                except DeviceError as error:
                    self._failure = error
                    raise
                player.recycle(transfer)
                plan = player.plan
                message = fault_message(plan, self.downloads[0], self._symbols) if player.can_fault else ""
                self._failure = InputError(message) if message else None
                self.downloads = []
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        return self.results


class Player:
    """Its methods run inside `with device.use():`."""

    def __init__(self, plan: Plan, store: WeightStore, counters: Counters | None = None) -> None:
        self.plan = plan
        self.device = store.device
        self.counters = counters or Counters()
        self._driver = driver = store.device.driver
        self._sizing = Sizing(plan)
        self._buffers, self._pipelines = prepare(plan, store)
        self._params = driver.buffer(self._sizing.params_bytes, Usage.UNIFORM)
        users = [*plan.steps, *plan.inputs, *plan.outputs, *(step for stage in plan.undo for step in stage)]
        used = {i for user in users if isinstance(user, Dispatch | Port) for i in user.buffers}
        used |= {stage.readback.buffer for stage in self._sizing.stages if stage.readback}
        self._private = [i for i in sorted(used) if plan.buffers[i].kind not in SHARED]
        self._most = {i: sym.high(plan.buffers[i].nbytes) for i in self._private}
        self._growing = [i for i in self._private if not isinstance(plan.buffers[i].nbytes, int)]
        if sum(self._most[i] for i in self._growing) <= SENSIBLE_BYTES:
            self._growing = []
        for i in self._private:
            self._buffers[i] = driver.buffer(0 if i in self._growing else self._most[i])
        status = [self._buffers[i] for i in self._private if plan.buffers[i].kind == "status"]
        self._status: list[Span] = [(buffer, STATUS_BYTES) for buffer in status if plan.faults]
        self._clear: list[Copy] = [(driver.zeros, 0, buffer, 0, STATUS_BYTES) for buffer in status]
        # Steps with equal bindings share a bind group.
        self._groups: dict[tuple[tuple[int, ...], Layout, tuple[sym.Size, ...]], BindGroup] = {}
        # For the steps or the undo of each stage: their pipelines, groups and rows of workgroup counts.
        self._bound: dict[tuple[int, bool], list[tuple[Pipeline, BindGroup, int]]] = {}
        self._idle: list[Transfer] = []
        self._sized: tuple[Mapping[str, int], int] | None = None
        self._values: list[int] = []
        self._launches: list[Launch] = []
        self._cuts: Sequence[int] = ()
        # At the live sizes: the shape of each output, and by its position the bytes of each tensor.
        self._shapes: list[tuple[int, ...]] = []
        self._output_spans: dict[int, list[Span]] = {}
        self._has_large_output = False
        self._loans = loans.Loans(driver)
        # The shapes of the last call that read its results.
        self._read_shapes: list[tuple[int, ...]] = []
        # The parameters go up with every call. That costs less than a write of their own when they change.
        self._sizes: list[Piece] = []
        written = {i for stage in self._sizing.stages for i in self._written_states(stage)}
        self._states = [self._buffers[i] for i in sorted(written)]
        self._cheap_to_repeat = sum(buffer.size for buffer in self._states) <= PRESERVED_BYTES
        self._latest: Transfer | None = None
        self._undoable = any(plan.undo)
        # The stage that the latest call has reached, and the driver's submission just before it.
        self._reached: tuple[int, int] | None = None

    @property
    def can_fault(self) -> bool:
        return bool(self._status)

    @property
    def writes_state(self) -> bool:
        return bool(self._states)

    @property
    def gpu_bytes(self) -> int:
        """Without what the store holds."""
        return sum(buffer.size for buffer in (self._params, *(self._buffers[i] for i in self._private)))

    def start(
        self,
        inputs: Sequence[Argument],
        symbols: Mapping[str, int],
        keep: bool = False,
        read: bool = True,
        timings: list[Timing] | None = None,
        undo_log: UndoLog | None = None,
    ) -> Pending:
        """Submits a call whose inputs fit `symbols`. Only a Readback or `Plan.undo` makes it wait.

        If a plan with an undo fails, the states get their old values back. `undo_log` gains a function
        that does the same after a later failure, as long as this player has started no other call.
        """
        self._reached = None
        self._driver.sweep()
        # Calls that overlap gain nothing by sealing. One that ran in vain would also overwrite the old
        # values that a log counts on.
        repeatable = not self._states or (
            self._cheap_to_repeat and self._latest in self._idle and undo_log is None
        )
        if not self._undoable:
            return self._play(inputs, symbols, keep, read, timings, repeatable)
        if undo_log is not None:
            undo_log.append(self._undo)
        try:
            pending = self._play(inputs, symbols, keep, read, timings, repeatable)
            pending.result()
        except BaseException:
            self._undo()
            raise
        return pending

    def recycle(self, transfer: Transfer) -> None:
        if len(self._idle) < IDLE_TRANSFERS and self._buffers:
            self._idle.append(transfer)

    def close(self) -> None:
        """Calls in flight can still be collected."""
        self._reached = None
        self._launches = []
        self._sizes = []
        self._output_spans = {}
        self._loans.clear()
        self._states = []
        self._latest = None
        for held in (self._buffers, self._private, self._idle, self._groups, self._bound, self._pipelines):
            held.clear()

    def _play(
        self,
        inputs: Sequence[Argument],
        symbols: Mapping[str, int],
        keep: bool,
        read: bool,
        timings: list[Timing] | None,
        repeatable: bool,
    ) -> Pending:
        self.counters.dispatches = 0
        for number, stage in enumerate(self._sizing.stages):
            if self._sized != (symbols, number):
                self._resize(symbols, number)
            self.counters.dispatches += len(self._launches)
            uploads, incoming = self._inputs(inputs) if number == 0 else ([], [])
            uploads += self._sizes
            work = Commands(self._clear if number == 0 else (), self._launches, cuts=self._cuts)
            if timings is not None:
                self._send(symbols, uploads, [], Commands(work.before), Commands(incoming), None).result()
                self._reached = (number, self._driver.submission)
                timings += self._time(stage, symbols)
                uploads, incoming, work = [], [], Commands()
            playing = number if timings is None else None
            if stage.readback is None:
                break
            span = (self._buffers[stage.readback.buffer], 8)
            pending = self._send(symbols, uploads, [span], work, Commands(incoming), playing)
            pending.downloads.append(word := np.empty(8, np.uint8))
            pending.result()
            symbols = {**symbols, stage.readback.symbol: int(word.view(np.int64)[0])}
        kept, outgoing = self._keep() if keep else ([], [])
        lent, direct = self._lend() if read and self._has_large_output else ({}, [])
        outputs = self._output_spans.items() if read else ()
        spans = [span for position, own in outputs if position not in lent for span in own]
        extra = Commands(incoming, (), outgoing + direct)
        pending = self._send(symbols, uploads, spans, work, extra, playing, repeatable and playing == 0)
        # The GPU is at work by now.
        pending.kept = kept
        if read:
            self._make_room(pending, lent)
        else:
            pending.results = kept or self._numbers()
        return pending

    def _send(
        self,
        symbols: Mapping[str, int],
        uploads: Sequence[Piece],
        downloads: Sequence[Span],
        work: Commands,
        extra: Commands,
        stage: int | None,
        repeatable: bool = False,
    ) -> Pending:
        """`stage` is the one whose dispatches are in `work`, if any are.

        The caller adds an array for each of `downloads` to those of the result.
        """
        overlaps = self._latest is not None and self._latest not in self._idle
        # An interrupted call must not leave a state half changed, so then it takes a single submit.
        transfer = self._idle.pop() if self._idle else Transfer(self.device, divisible=not self._states)
        self._latest = transfer
        transfer.arrange(uploads, [*self._status, *downloads], work)
        if stage is not None and self._undoable:
            self._reached = (stage, self._driver.submission)
        transfer.send(uploads, extra)
        transfer.encode_ahead(self._states if repeatable else None, overlaps)
        self.counters.submits += 1
        pending = Pending(self, symbols, transfer)
        if self._status:
            pending.downloads.append(np.empty(STATUS_BYTES, np.uint8))
        return pending

    def _undo(self) -> None:
        with self.device.use():
            if self._reached is None:
                return
            stage, submission = self._reached
            self._reached = None
            ran = stage if self._driver.submission == submission else stage + 1
            # The parameters of every stage so far went up with the last one that ran.
            launches = [launch for n in reversed(range(ran)) for launch in self._launches_of(n, undo=True)]
            self._driver.run(Commands(launches=launches))

    def _segments(self, data: Bytes) -> list[Bytes]:
        size = self.plan.segment_bytes
        if 0 < data.size <= size:
            return [data]
        return [data[start : start + size] for start in range(0, data.size, size)]

    def _inputs(self, inputs: Sequence[Argument]) -> tuple[list[Piece], list[Copy]]:
        uploads: list[Piece] = []
        incoming: list[Copy] = []
        for port, value in zip(self.plan.inputs, inputs, strict=True):
            if not isinstance(port, Port) or not port.buffers:
                continue
            segments = [self._buffers[i] for i in port.buffers]
            if isinstance(value, DeviceTensor):
                incoming += copies(
                    value.segments, value.segment_bytes, segments, self.plan.segment_bytes, value.nbytes
                )
            else:
                uploads += zip(segments, self._segments(np.asarray(value).ravel().view(np.uint8)))
        return uploads, incoming

    def _numbers(self) -> list[Result]:
        """The results that are no tensors, and None for the others."""
        return [
            shape[0] if isinstance(out, sym.Sym) else None if isinstance(out, Port) else out
            for out, shape in zip(self.plan.outputs, self._shapes, strict=True)
        ]

    def _keep(self) -> tuple[list[Result], list[Copy]]:
        """The results with new DeviceTensors, and the copies that fill those."""
        results = self._numbers()
        outgoing: list[Copy] = []
        for position, out in enumerate(self.plan.outputs):
            if isinstance(out, Port):
                results[position] = tensor = DeviceTensor(self.device, out.dtype, self._shapes[position])
                segments = [self._buffers[i] for i in out.buffers]
                outgoing += copies(
                    segments, self.plan.segment_bytes, tensor.segments, tensor.segment_bytes, tensor.nbytes
                )
        return results, outgoing

    def _lend(self) -> tuple[dict[int, Bytes], list[Copy]]:
        """By their positions, the results that need no download, and the copies that fill those."""
        lent = {}
        direct: list[Copy] = []
        for position, spans in self._output_spans.items():
            if len(spans) == 1:
                ((source, nbytes),) = spans
                if loan := self._loans.take(nbytes, recurs=self._shapes == self._read_shapes):
                    buffer, lent[position] = loan
                    direct.append((source, 0, buffer, 0, nbytes + -nbytes % 4))
        self._read_shapes = self._shapes
        return lent, direct

    def _make_room(self, pending: Pending, lent: Mapping[int, Bytes]) -> None:
        """Gives the call its results: those that are lent, and new arrays that its downloads will fill."""
        pending.results = self._numbers()
        for position, out in enumerate(self.plan.outputs):
            if not isinstance(out, Port):
                continue
            shape = self._shapes[position]
            if position in lent:
                pending.results[position] = lent[position].view(out.dtype.numpy).reshape(shape)
            else:
                pending.results[position] = array = np.empty(shape, out.dtype.numpy)
                pending.downloads += self._segments(array.reshape(array.size).view(np.uint8))

    def _size_outputs(self) -> None:
        segment = self.plan.segment_bytes
        self._shapes = []
        self._output_spans = {}
        for out, rows in zip(self.plan.outputs, self._sizing.outputs, strict=True):
            shape = tuple(self._values[row] for row in rows)
            if isinstance(out, Port):
                shape = tuple(
                    n for dim, n in enumerate(shape, -len(shape)) if n != 1 or dim not in out.optional
                )
                nbytes = math.prod(shape) * out.dtype.itemsize
                self._output_spans[len(self._shapes)] = [
                    (self._buffers[i], min(nbytes - start, segment))
                    for i, start in zip(out.buffers, range(0, nbytes, segment))
                ]
            self._shapes.append(shape)
        sizes = (nbytes for spans in self._output_spans.values() for _, nbytes in spans)
        self._has_large_output = max(sizes, default=0) >= loans.LEAST_BYTES

    def _resize(self, symbols: Mapping[str, int], number: int) -> None:
        stage = self._sizing.stages[number]
        try:
            values = self._sizing.evaluate(symbols, stage)
        except Outgrown as outgrown:
            earlier = self._sizing.stages[:number]
            outgrown.changed_state = not self._undoable and any(map(self._written_states, earlier))
            raise
        self._sized = None
        self._grow(values, preserve=number > 0)
        if self._sizing.params_bytes:
            self._sizes = [(self._params, self._sizing.params(values))]
        self._values = values
        self._launches = self._launches_of(number, undo=False)
        self._cuts = stage.cuts(values, self.device.speed)
        if stage.readback is None:
            self._size_outputs()
        if symbols:
            self.counters.resizes += 1
        self._sized = (symbols, number)

    def _launches_of(self, number: int, undo: bool) -> list[Launch]:
        if (number, undo) not in self._bound:
            stage = self._sizing.stages[number]
            steps = stage.undo if undo else stage.steps
            self._bound[number, undo] = [(*self._bind(step, offset), row) for step, row, offset in steps]
        values = self._values
        return [
            (pipeline, group, groups, 1) if groups <= MAX_GROUPS else (pipeline, group, *grid(groups))
            for pipeline, group, row in self._bound[number, undo]
            if (groups := values[row]) > 0
        ]

    def _grow(self, values: Sequence[int], preserve: bool) -> None:
        limit = self.device.target.max_binding_bytes
        for i in self._growing:
            old = self._buffers[i]
            needed = values[self._sizing.nbytes[i]]
            if needed > limit:
                raise DeviceError(f"These sizes need a buffer of {needed} bytes; the GPU allows {limit}.")
            if needed > old.size:
                new = self._driver.buffer(min(roomy(needed), self._most[i], limit))
                if preserve:
                    self._driver.run(Commands([(old, 0, new, 0, old.size)]))
                self._bound = {}
                self._launches = []
                self._groups = {key: group for key, group in self._groups.items() if i not in key[0]}
                self._buffers[i] = new

    def _bind(self, step: Dispatch, offset: int) -> tuple[Pipeline, BindGroup]:
        pipeline = self._pipelines[step.shader]
        key = (step.buffers, pipeline.layout, step.params)
        if key not in self._groups:
            bindings: list[Binding] = [(self._buffers[i], 0, self._buffers[i].size) for i in step.buffers]
            if step.params:
                bindings.append((self._params, offset, 16 * -(-len(step.params) // 4)))
            self._groups[key] = self._driver.group(pipeline.layout, bindings)
        return pipeline, self._groups[key]

    def _written_states(self, stage: Submit) -> set[int]:
        return {
            i
            for step, _, _ in stage.steps
            for i, write in zip(step.buffers, self.plan.shaders[step.shader].writes, strict=True)
            if write and self.plan.buffers[i].kind == "state"
        }

    def _time(self, stage: Submit, symbols: Mapping[str, int]) -> list[Timing]:
        live = [step for step, row, _ in stage.steps if self._values[row] > 0]
        pieces = Commands(launches=self._launches, cuts=self._cuts).pieces()
        times = [seconds for piece in pieces for seconds in self._driver.time(piece.launches)]
        return [
            Timing(
                step,
                seconds,
                *(sym.evaluate(size, symbols) for size in (step.groups, step.flops, step.traffic)),
            )
            for step, seconds in zip(live, times, strict=True)
        ]
