"""Everything in a Plan that depends on the live sizes, worked out in one pass over a table."""

import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError
from etwgpu.ir import sym
from etwgpu.ir.size_table import SizeTable, evaluator
from etwgpu.ir.sym import Size, Sym
from etwgpu.plan.plan import Dispatch, Plan, Port, Readback
from etwgpu.runtime.gpu.driver import Bytes
from etwgpu.runtime.gpu.speed import Speed

MAX_GROUPS = 65535
# WebGPU binds a uniform at multiples of 256 bytes.
SLICE_WORDS = 64
# macOS ends a submit after a few hundred ms, and Windows after 2 s. A submit has this much work at the
# device's ceilings, of which a poor kernel reaches a tenth.
SUBMIT_SECONDS = 0.025


class Outgrown(Exception):
    """A guard failed at these symbol values: the call needs another plan."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        # Whether an earlier stage of the call has written to a state, and the plan cannot undo that.
        self.changed_state = False


@dataclass
class Submit:
    """The steps up to a readback, and the conditions that can first be tested before them."""

    # Each dispatch, with the row of its workgroup count and the byte offset of its parameters.
    steps: list[tuple[Dispatch, int, int]] = field(default_factory=list)
    undo: list[tuple[Dispatch, int, int]] = field(default_factory=list)
    checks: list[tuple[int, int]] = field(default_factory=list)
    guards: list[int] = field(default_factory=list)
    readback: Readback | None = None
    # For each step, the rows of its workgroup count, its arithmetic and its traffic.
    work: list[tuple[int, int, int]] = field(default_factory=list)
    # Layers repeat, so these are few.
    kinds_of_work: Counter[tuple[int, int, int]] = field(default_factory=Counter)

    def cuts(self, values: Sequence[int], speed: Speed) -> Sequence[int]:
        """Where a new submit starts, among the steps that run at these sizes."""
        seconds = {
            (groups, flops, traffic): speed.seconds(values[flops], values[traffic])
            for groups, flops, traffic in self.kinds_of_work
            if values[groups] > 0
        }
        if sum(each * self.kinds_of_work[kind] for kind, each in seconds.items()) <= SUBMIT_SECONDS:
            return ()
        cuts = []
        planned = 0.0
        for position, each in enumerate(seconds[kind] for kind in self.work if kind in seconds):
            if planned and planned + each > SUBMIT_SECONDS:
                cuts.append(position)
                planned = 0.0
            planned += each
        return cuts


class Sizing:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        table = SizeTable()
        self.stages = [Submit()]
        known_from: dict[str, int] = {}
        slices: dict[tuple[Size, ...], int] = {(): 0}
        words: list[int] = []

        def placed(step: Dispatch) -> tuple[Dispatch, int, int]:
            if step.params not in slices:
                slices[step.params] = 4 * len(words)
                words.extend(map(table.add, step.params))
                words.extend([words[-1]] * (-len(words) % SLICE_WORDS))
            return step, table.add(step.groups), slices[step.params]

        for step in plan.steps:
            if isinstance(step, Readback):
                self.stages[-1].readback = step
                known_from[step.symbol] = len(self.stages)
                self.stages.append(Submit())
            else:
                self.stages[-1].steps.append(placed(step))
                work = (table.add(step.groups), table.add(step.flops), table.add(step.traffic))
                self.stages[-1].work.append(work)
                self.stages[-1].kinds_of_work[work] += 1
        for stage, undo in zip(self.stages, plan.undo):
            stage.undo = list(map(placed, undo))

        def stage_of(size: Size) -> Submit:
            return self.stages[max((known_from.get(atom.name, 0) for atom in sym.symbols(size)), default=0)]

        for position, check in enumerate(plan.checks):
            stage_of(check.condition).checks.append((table.add(check.condition), position))
        for guard in plan.guards:
            stage_of(guard).guards.append(table.add(guard))
        distinct, self._words = np.unique(np.array(words, np.intp), return_inverse=True)
        self._params: list[int] = distinct.tolist()
        self.params_bytes = 4 * len(words)
        self.nbytes = [table.add(buffer.nbytes) for buffer in plan.buffers]
        # The rows of a tensor's shape, or of an integer.
        self.outputs = [
            list(
                map(table.add, out.shape if isinstance(out, Port) else [out] if isinstance(out, Sym) else [])
            )
            for out in plan.outputs
        ]
        self._evaluate = evaluator(table.rows)

    def evaluate(self, symbols: Mapping[str, int], stage: Submit) -> list[int]:
        """The value of every row, if the stage can run at these sizes."""
        values = self._evaluate(symbols)
        for row, position in stage.checks:
            if not values[row]:
                check = self._plan.checks[position]
                raise InputError(_fill(check.message, (sym.evaluate(v, symbols) for v in check.values)))
        if not all(values[row] for row in stage.guards):
            raise Outgrown(symbols)
        return values

    def params(self, values: Sequence[int]) -> Bytes:
        """The contents of the parameter buffer."""
        return clamp_i32([values[row] for row in self._params]).take(self._words).view(np.uint8)


def clamp_i32(values: Sequence[int]) -> NDArray[np.int32]:
    try:
        return np.frombuffer(array.array("i", values), np.int32)
    except OverflowError:
        return np.array([min(max(value, -(2**31)), 2**31 - 1) for value in values], np.int32)


def grid(groups: int) -> tuple[int, int]:
    rows = -(-groups // MAX_GROUPS)
    return -(-groups // rows), rows


def fault_message(plan: Plan, status: Bytes, symbols: Mapping[str, int]) -> str:
    """What the status words say went wrong, if anything."""
    words = status.tobytes()
    number = int.from_bytes(words[:4], "little")
    if not number:
        return ""
    fault = plan.faults[number - 1]
    value = int.from_bytes(words[4:12], "little", signed=True)
    return _fill(fault.message, (value, *(sym.evaluate(size, symbols) for size in fault.values)))


def _fill(message: str, values: Iterable[int]) -> str:
    # `str.format` would also act on braces in the names from a file.
    for value in values:
        message = message.replace("{}", str(value), 1)
    return message
