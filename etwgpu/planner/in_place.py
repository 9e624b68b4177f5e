"""Decides which writes go into the memory of what they change, and orders its readers before them.

A state is changed in place unless something needs its old value together with the new one. Then the new
value is made apart, and copied into the state at the end.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from etwgpu.ir import formula
from etwgpu.ir.primitives import Scatter, UserKernel
from etwgpu.ir.tensor import Map, State, Tensor
from etwgpu.ir.tensor_graph import Output, TensorGraph
from etwgpu.planner.dataflow import Flow, Writes, makes_checks, typical_bytes
from etwgpu.planner.undo import checked_first, journal

# A state of a few numbers, such as a counter, is not worth naming as copied.
SMALL_BYTES = 64


@dataclass
class Placement:
    graph: TensorGraph
    flow: Flow
    # The graph's outputs, each with memory of its own.
    outputs: list[Output]
    # For a write to a state, the write that takes it back.
    undo: dict[Tensor, Tensor]
    # The states that each call copies whole.
    copied: list[State]


def place_writes(graph: TensorGraph, undo: Literal["faults", "always", "never"]) -> Placement:
    """`graph` comes from `write_through_views`."""
    outputs: list[Output] = [x.materialized() if isinstance(x, Tensor) else x for x in graph.outputs]
    results = [x for x in outputs if isinstance(x, Tensor)]
    tensors = graph.tensors()
    # How many of each state's writes are in place.
    direct = {state: len(values) for state, values in graph.updates.items()}
    while True:
        chains = {state: _chain(state, values, direct[state]) for state, values in graph.updates.items()}
        writes = Writes(_overwrites(tensors, graph.roots, chains))
        written = [x for chain in chains.values() for x in chain[1:]]
        flow = Flow(graph, [*results, *written], writes)
        ordering = _Ordering(flow)
        conflicts = {state: at for state, chain in chains.items() if (at := ordering.add(chain)) is not None}
        if not conflicts:
            break
        direct |= conflicts

    checking = [x for x in flow.tensors if isinstance(x, Map) and makes_checks(x)]
    fails_late = bool(flow.items) or any(isinstance(x, UserKernel) for x in flow.tensors)
    may_fail = bool(written) and (bool(checking) or fails_late)
    if undo == "faults" and may_fail and not fails_late and (guarded := checked_first(graph, checking)):
        return place_writes(guarded, "never")

    copied = [
        s for s, values in graph.updates.items() if direct[s] < len(values) or s in ordering.saved_whole
    ]
    undone: dict[Tensor, Tensor] = {}
    if undo == "always" or (undo == "faults" and may_fail):
        undone = journal(written, writes)
        copied += [s for s, chain in chains.items() if any(isinstance(x, Map) for x in chain)]
    if writes.after:
        kept = [x for new, back in undone.items() for x in back.operands if x is not new]
        flow = Flow(graph, [*results, *written, *kept], writes)
    return Placement(
        graph, flow, outputs, undone, [s for s in dict.fromkeys(copied) if typical_bytes(s) > SMALL_BYTES]
    )


def _chain(state: State, values: tuple[Tensor, ...], direct: int) -> list[Tensor]:
    """The tensors that the state's memory holds in turn."""
    chain = [state, *values[:direct]]
    return chain if direct == len(values) else [*chain, values[-1].materialized()]


def _overwrites(
    tensors: list[Tensor], roots: list[Tensor], chains: dict[State, list[Tensor]]
) -> dict[Tensor, Tensor]:
    """Outside the states, a Scatter takes over another that only it reads, or else a copy of its base."""
    overwrites = {new: old for chain in chains.values() for old, new in pairwise(chain)}
    readers = Counter([*roots, *(operand for x in tensors for operand in x.operands)])
    for x in tensors:
        if isinstance(x, Scatter) and x not in overwrites:
            is_dead = isinstance(x.base, Scatter) and readers[x.base] == 1
            overwrites[x] = x.base if is_dead else x.base.materialized()
    return overwrites


class _Ordering:
    """Fills in the `Writes` of a flow, one state at a time."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        # The states of which a Map as large as a copy must be saved.
        self.saved_whole: set[Tensor] = set()
        self._positions = {tensor: n for n, tensor in enumerate(flow.tensors)}
        self._followers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in flow.tensors:
            for needed in flow.needs(tensor):
                self._followers[needed].append(tensor)

    def add(self, chain: list[Tensor]) -> int | None:
        """Gives the position of the first write that cannot be in place, if there is one."""
        for position, (old, new) in enumerate(pairwise(chain)):
            if not self._order(chain[0], old, new):
                return position
        return None

    def _order(self, state: Tensor, old: Tensor, new: Tensor) -> bool:
        writes = self.flow.writes
        consumers = self.flow.consumers
        if isinstance(new, Scatter) and old in (new.offsets, new.values):
            return False
        later = self._following(new) if set(consumers[old]) - {new} else set()
        # Tensors whose code loads `old`, and whether each element needs only the one at its own place.
        aligned = {old: True}
        earlier: dict[Tensor, None] = {}
        saved: set[Tensor] = set()
        waiting = {old}
        while waiting:
            x = min(waiting, key=lambda tensor: self._positions.get(tensor, -1))
            waiting.remove(x)
            if x is not old:
                earlier[x] = None
                if not isinstance(x, Map) or x.order is not None:
                    continue
                aligned[x] = _is_aligned(x, aligned)
            too_late = not later.isdisjoint(consumers[x])
            if new in consumers[x]:
                is_base = isinstance(new, Scatter) and x is old
                too_late |= not is_base and not (isinstance(new, Map) and _is_aligned(new, {x: aligned[x]}))
            if too_late and x is old:
                return False
            if too_late:
                saved.add(x)
                del aligned[x]
            else:
                waiting.update(reader for reader in consumers[x] if reader is not new)

        writes.saved |= saved
        if any(2 * typical_bytes(x) > typical_bytes(old) for x in saved):
            self.saved_whole.add(state)
        if isinstance(new, Map) and any(operand in aligned for operand in new.operands):
            writes.alone.add(new)
        if earlier or old not in (state, *new.operands):
            writes.after[new] = [old, *earlier] if old is not state else list(earlier)
        for x in writes.after.get(new, ()):
            self._followers[x].append(new)
        return True

    def _following(self, first: Tensor) -> set[Tensor]:
        """All that can only happen after it."""
        found: set[Tensor] = set()
        stack = [first]
        while stack:
            fresh = set(self._followers[stack.pop()]) - found
            found |= fresh
            stack += fresh
        return found


def _is_aligned(x: Map, aligned: dict[Tensor, bool]) -> bool:
    return all(aligned[r.detail] and formula.keeps_order(r, x.shape) for r in x.reads if r.detail in aligned)
