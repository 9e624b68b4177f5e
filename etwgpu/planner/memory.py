"""Gives every storage its buffers. Activations share a pool by lifetime."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.plan.plan import Buffer
from etwgpu.planner.generate import Schedule
from etwgpu.shaders.job import Kernel
from etwgpu.shaders.wgsl.storage import Storage


def allocate(schedule: Schedule, fixed: Mapping[Storage, Buffer]) -> "Memory":
    """`fixed` describes the storages that are not scratch, each as one buffer of any size.

    In a plan without read-backs, an input's buffer is scratch after its last use, and an output's before
    its first.
    """
    memory = Memory({**fixed, **_derived(schedule.setup, fixed)}, schedule.context.target.segment_bytes)
    steps = [kernel for stage in schedule.stages for kernel in stage.kernels]
    steps += [kernel for stage in schedule.stages for kernel in stage.undo]
    pooled = ("scratch", "input", "output") if len(schedule.stages) == 1 else ("scratch",)
    lives: dict[Storage, tuple[int, int]] = {}
    for moment, kernel in enumerate(steps):
        for storage in kernel.storages:
            kind = memory.fixed[storage].kind if storage in memory.fixed else "scratch"
            if kind in pooled:
                first = 0 if kind == "input" else lives.get(storage, (moment,))[0]
                lives[storage] = (first, len(steps) if kind == "output" else moment)
    memory.pool(lives)
    return memory


class Memory:
    def __init__(self, fixed: Mapping[Storage, Buffer], segment_bytes: int) -> None:
        self.buffers: list[Buffer] = []
        self.fixed = fixed
        self._segment_bytes = segment_bytes
        self._segments: dict[Storage, tuple[int, ...]] = {}

    def segments(self, storage: Storage) -> tuple[int, ...]:
        """The positions of its buffers."""
        if storage not in self._segments:
            whole = self.fixed[storage]
            first = len(self.buffers)
            for segment, nbytes in enumerate(self._sizes(storage)):
                self.buffers.append(replace(whole, nbytes=nbytes, offset=segment * self._segment_bytes))
            self._segments[storage] = tuple(range(first, len(self.buffers)))
        return self._segments[storage]

    def _sizes(self, storage: Storage) -> list[Size]:
        if storage.segments == 1:
            return [storage.nbytes]
        segment = self._segment_bytes
        return [sym.clamp(storage.nbytes - n * segment, 0, segment) for n in range(storage.segments)]

    def pool(self, lives: Mapping[Storage, tuple[int, int]]) -> None:
        """From the largest segment down, each takes the first buffer that is free for its whole life."""
        wanted = [(size, storage) for storage in lives for size in self._sizes(storage)]
        busy: list[int] = []
        sizes: list[dict[Size, None]] = []
        for size, storage in sorted(wanted, key=lambda entry: -sym.typical(entry[0])):
            first, last = lives[storage]
            # A buffer that grows after a read-back loses its contents, so it is not shared.
            late = any(atom.source is not None for atom in sym.symbols(size))
            moments = -1 if late else (2 << last) - (1 << first)
            slot = next((n for n, taken in enumerate(busy) if not taken & moments), len(busy))
            if slot == len(busy):
                busy.append(0)
                sizes.append({})
            busy[slot] |= moments
            sizes[slot][size] = None
            self._segments[storage] = (*self._segments.get(storage, ()), slot)
        self.buffers += [Buffer("scratch", functools.reduce(sym.max, held)) for held in sizes]


def _derived(setup: Sequence[Kernel], fixed: Mapping[Storage, Buffer]) -> dict[Storage, Buffer]:
    """What the load computes, keyed by how, so that equal contents have equal keys in every plan."""
    keys = {storage: buffer.key for storage, buffer in fixed.items()}
    for kernel in setup:
        recipe = repr((kernel.source, [keys.get(storage) for storage in kernel.storages]))
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        keys |= {s: f"{digest}.{n}" for n, s in enumerate(kernel.storages) if kernel.writes[n]}
    return {s: Buffer("derived", s.nbytes, key) for s, key in keys.items() if s not in fixed}
