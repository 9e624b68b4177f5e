"""Decides which sequences the next step serves."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from etwgpu.llm.engine.caches import Cache
from etwgpu.llm.engine.sequence import Picture, Sequence

_NEVER = -2


class Limits(NamedTuple):
    context: int
    # A sequence of more tokens than this is of another kind, which LongRoPE turns differently.
    short_context: int
    sequences: int
    # How many tokens of a prompt a step of their own takes, at least and at most.
    least_chunk: int
    chunk: int


class Step(NamedTuple):
    """Each of the sequences gets `length` tokens from its `fed` on. Several only ever get one."""

    sequences: list[Sequence]
    length: int
    kind: int

    @property
    def pictures(self) -> list[Picture]:
        """Those that it reads, whole or in part. It then has one sequence."""
        first = self.sequences[0]
        return first.pictures_in(first.fed, first.fed + self.length)


class Scheduler:
    """Sequences enter in their order. When blocks run out, the latest goes back to waiting.

    A piece of a prompt and a step of all others take turns.
    """

    def __init__(self, cache: Cache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        # By age, each with its kind.
        self.running: dict[Sequence, int] = {}
        # The number of the last step that served each.
        self._served: dict[Sequence, int] = {}
        self._steps = 0

    def next_step(self) -> Step | None:
        """It counts only once it is `submitted`."""
        self.retire()
        for sequence in [s for s, kind in self.running.items() if self._wants(s) and kind != self._kind(s)]:
            self._suspend(sequence)
        self._admit()
        ready = [sequence for sequence in self.running if self._wants(sequence)]
        if not ready:
            return None
        first = min(ready, key=self._served.__getitem__)
        kind = self.running[first]
        if (length := self._length(first)) > 1:
            return Step([first], length, kind)
        batch = [s for s in ready if self.running[s] == kind and self._length(s) == 1]
        for sequence in batch:
            while sequence in self.running and not self.cache.grow(sequence):
                self._suspend(next(reversed(self.running)))
        batch = [sequence for sequence in batch if sequence in self.running]
        return Step(batch, 1, kind) if batch else None

    def submitted(self, step: Step) -> None:
        self._steps += 1
        for sequence in step.sequences:
            sequence.fed += step.length
            self._served[sequence] = self._steps
            self.cache.share(sequence)

    def retire(self) -> None:
        """Frees the blocks of the sequences that are over."""
        for sequence in [sequence for sequence in self.running if sequence.is_over]:
            self._leave(sequence)
        if any(sequence.is_over for sequence in self.waiting):
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.is_over)

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """After the cache has been lost: these are all that there are, and wait to be read again."""
        self.cache.clear()
        self.running = {}
        self._served = {}
        self.waiting = deque(sequences)

    def _wants(self, sequence: Sequence) -> bool:
        return not sequence.limit_reached(self.limits.context)

    def _kind(self, sequence: Sequence) -> int:
        return int(sequence.length > self.limits.short_context)

    def _length(self, sequence: Sequence) -> int:
        pause = self.cache.pause(sequence)
        left = (pause if sequence.fed < pause else sequence.length) - sequence.fed
        length = min(left, self.limits.chunk)
        if pictures := sequence.pictures_in(sequence.fed, sequence.fed + length):
            # The tokens of a picture may attend to its later ones, so it waits for a piece that holds it all.
            last = pictures[-1]
            before = last.start - sequence.fed
            if last.stop > sequence.fed + length and before >= len(pictures):
                length = before
            if sequence.pictures_in(sequence.fed, sequence.fed + length):
                return length
        return length if length >= self.limits.least_chunk else 1

    def _is_reading(self, sequence: Sequence) -> bool:
        return self._length(sequence) > 1 or bool(sequence.pictures_in(sequence.fed, sequence.length))

    def _admit(self) -> None:
        """One prompt is read at a time, so the next finds all that they share."""
        if not self.waiting or len(self.running) == self.limits.sequences:
            return
        if self.waiting[0].pending is not None or any(map(self._is_reading, self.running)):
            return
        if any(self._served[s] < self._steps - 1 for s in self.running if self._wants(s)):
            return
        sequence = self.waiting[0]
        known = self.cache.enter(sequence, self._kind(sequence), spare=len(self.running))
        if known is None:
            return
        self.waiting.popleft()
        sequence.fed = known
        if sequence.began is None:
            sequence.speed.prompt_tokens = sequence.prompt_tokens - known
        self.running[sequence] = self._kind(sequence)
        # It comes first, and none enters before that: the recurrent state that it starts from is not its own.
        self._served[sequence] = _NEVER

    def _suspend(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self.waiting.appendleft(sequence)

    def _leave(self, sequence: Sequence) -> None:
        self.cache.leave(sequence)
        del self.running[sequence]
        del self._served[sequence]
