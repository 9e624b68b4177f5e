"""Runs any number of sequences through one model."""

import contextlib
import numbers
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from etwgpu.errors import InputError
from etwgpu.llm import layout
from etwgpu.llm.engine.models import model_of
from etwgpu.llm.engine.sampler import Sampler, draw_inputs
from etwgpu.llm.engine.scheduler import Scheduler, Step
from etwgpu.llm.engine.sequence import Picture, Sampling, Sequence, Source, Token, require
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.program import Program

DEFAULT_SEQUENCES = 32
DEFAULT_CACHE_BYTES = 256 << 20


@dataclass
class _Flight:
    """A step that is submitted. `choosing` has the sequences that get a token from it, by their rows."""

    step: Step
    choosing: dict[int, Sequence]
    call: Pending
    tokens: Pending
    scores: Pending | None = None


class Engine:
    """It has no thread. Whichever thread waits for something runs the steps of all, until it has that.

    A step is submitted before the tokens of the one before are read, so the host works beside the GPU.
    A sequence's tokens are all that it needs to go on. So after an interrupt, or when the program has been
    reset or called, the cache is dropped and the sequences are read again.
    """

    def __init__(
        self, program: Program, sequences: int = DEFAULT_SEQUENCES, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> None:
        most = layout.MAX_SEQUENCES
        require("max_sequences", sequences, numbers.Integral, lambda x: 1 <= x <= most, f"from 1 to {most}")
        require("cache_bytes", cache_bytes, numbers.Integral, lambda x: x >= 0, "a whole number from 0")
        self.program = program
        self.model = model_of(program, sequences, cache_bytes)
        self.context = self.model.limits.context
        self.vocabulary = self.model.board.vocabulary
        self.scheduler = Scheduler(self.model.cache, self.model.limits)
        # Of an encoder-decoder.
        has_start = layout.START_TOKENS in program.method_names
        self.start_tokens = layout.token_list(program.method(layout.START_TOKENS)() if has_start else None)
        self._sampler = Sampler(program, self.model.board)
        self._changed = threading.Condition()
        self._driver: int | None = None
        self._incoming: deque[Sequence] = deque()
        # Only the thread that drives touches these.
        self._sequences: dict[Sequence, None] = {}
        self._flight: _Flight | None = None
        # The step whose sequences an error would end.
        self._at_work: Step | None = None
        self._version: int | None = program.state_version
        self._compile_seconds = 0.0
        self._wants_empty_cache = False

    @property
    def is_idle(self) -> bool:
        return not self._incoming and not self._sequences and self._flight is None

    def sequence(
        self,
        prompt: Any,
        sampling: Sampling,
        max_tokens: int | None,
        ends: Collection[int],
        source: Source | None = None,
    ) -> Sequence:
        """One that fits this model. An encoder-decoder encodes the prompt, unless it gets a `source`."""
        tokens = self._token_ids(prompt)
        self._require_tokens(sampling.logit_bias)
        if max_tokens is not None:
            require("max_tokens", max_tokens, numbers.Integral, lambda x: x >= 1, "1 or more")
        if self.start_tokens and source is None:
            source = Source([np.array([tokens], np.int64)], len(tokens))
            tokens = list(self.start_tokens)
        return Sequence(tokens, sampling, max_tokens, ends, source=source)

    def submit(self, sequence: Sequence) -> None:
        """To take it back, set its `cancelled`."""
        seed = sequence.sampling.seed
        entropy = np.random.SeedSequence(None if seed is None else abs(seed))
        sequence.seed = int(entropy.generate_state(1, np.uint64)[0])
        self._incoming.append(sequence)

    def stream(self, sequence: Sequence) -> Generator[Token, None, None]:
        """Submits it once its first token is wanted, and cancels it once no more are."""
        self.submit(sequence)
        try:
            while True:
                self.run_until(lambda: bool(sequence.output) or sequence.is_over)
                if sequence.output:
                    yield sequence.output.popleft()
                elif sequence.error:
                    raise sequence.error
                else:
                    return
        finally:
            sequence.cancelled = True

    def run_until(self, is_done: Callable[[], bool]) -> None:
        self.program.device.use()  # After a fork, the thread that drives may be gone.
        me = threading.get_ident()
        while True:
            try:
                with self._changed:
                    while self._driver is not None and not is_done():
                        self._changed.wait()
                    if is_done():
                        return
                    self._driver = me
                self._take_turn()
            finally:
                if self._driver == me:
                    with self._changed:
                        self._driver = None
                        self._changed.notify_all()

    def forget(self) -> None:
        """No later sequence uses what earlier ones computed."""
        self._wants_empty_cache = True

    def warm_up(self) -> None:
        """Compiles now what the first requests would wait for. No other thread may use the engine yet."""
        limits = self.model.limits
        one = Sequence([0])
        for kind in range(1 + (limits.short_context < limits.context)):
            for count, length in ((1, limits.chunk), (1, 1), (limits.sequences, 1)):
                self.model.runner(Step([one] * count, length, kind))
        if layout.STEP_PICTURES in self.program.method_names:
            self.model.runner(Step([Sequence([0], pictures=[Picture(Source([]), 0, 1)])], limits.chunk, 0))
        self._sampler.sampling.prepare()
        self._sampler.scoring.prepare()

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            raise InputError("The prompt must be one flat list of token ids.")
        given = list(prompt)
        if len(given) > self.context:
            raise InputError(
                f"The prompt has {len(given)} tokens, but the context holds {self.context}. "
                "Shorten it, or export with a larger context."
            )
        if not given:
            raise InputError("The prompt is empty.")
        if any(type(token) is not int and np.ndim(token) for token in given):
            raise InputError(
                "The prompt must be one flat list of token ids. Generate for one prompt at a time."
            )
        try:
            tokens = list(map(operator.index, given))
        except TypeError as error:
            raise InputError(f"The prompt must hold token ids, which are whole numbers: {error}.") from None
        self._require_tokens([min(tokens), max(tokens)])
        return tokens

    def _require_tokens(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary:
                raise InputError(f"The token id {token} is out of range: this model has {self.vocabulary}.")

    def _take_turn(self) -> None:
        version = self.program.state_version
        if version != self._version or self._wants_empty_cache:
            self._wants_empty_cache = False
            self._restart()
        # Whatever interrupts this turn leaves it so.
        self._version = None
        while self._incoming:
            if (new := self._incoming[0]) not in self._sequences:
                self._sequences[new] = None
                self.scheduler.waiting.append(new)
            self._incoming.popleft()
        self._at_work = None
        try:
            if self._advance(self.scheduler.next_step(), version):
                self.scheduler.retire()
                self._version = version
        except Exception as error:
            for sequence in self._at_work.sequences if self._at_work else self._sequences:
                if not sequence.is_over:
                    sequence.error = error
            self._restart()
        for sequence in [sequence for sequence in self._sequences if sequence.is_over]:
            sequence.notify()
            del self._sequences[sequence]

    def _restart(self) -> None:
        self._flight = None
        for sequence in self._sequences:
            sequence.pending = None
            sequence.settle(self.context)
        self.model.forget()
        self.scheduler.restart(self._sequences)

    def _advance(self, step: Step | None, version: int) -> bool:
        """Submits this step, and reads the last. It says whether the program's state was still ours."""
        earlier = self._flight
        self._flight = None
        # Tokens that are there do not wait for a compiler.
        if step is None or (earlier and not self.model.is_ready_for(step)):
            return earlier is None or self._deliver(earlier, version)
        self._at_work = step
        with self._compiling():
            runner = self.model.runner(step)
            for other in self._sampler.runners_for(step.sequences):
                other.prepare()
        for sequence in step.sequences:
            if sequence.began is None:
                sequence.began = self._clock()
        last = [(row, s) for row, s in enumerate(step.sequences) if s.fed + step.length == s.length]
        drawing = draw_inputs(step.sequences)
        call = runner.start([*self.model.inputs(step), *drawing])
        self.scheduler.submitted(step)
        if earlier and not self._deliver(earlier, version):
            return False
        self._at_work = step
        choosing = {row: sequence for row, sequence in last if not sequence.is_over}
        for row, sequence in choosing.items():
            sequence.pending = row
        redrawn = self._sampler.redraw(choosing, drawing)
        scores = self._sampler.score(choosing, len(step.sequences))
        self._flight = _Flight(step, choosing, call, redrawn or call, scores)
        return True

    def _deliver(self, flight: _Flight, version: int) -> bool:
        self._at_work = flight.step
        flight.call.result()
        ids = np.asarray(flight.tokens.result()[0]).tolist()
        scores = [np.asarray(part).tolist() for part in flight.scores.result()] if flight.scores else []
        # Checked last, since another thread may use the program at any time.
        if self.program.state_version != version:
            return False
        now = self._clock()
        for row, sequence in flight.choosing.items():
            token = Token(ids[row])
            if (count := sequence.sampling.logprobs) is not None:
                own, values, likeliest = (part[row] for part in scores)
                token = Token(ids[row], own[0], tuple(zip(likeliest[:count], values[:count])))
            sequence.pending = None
            if not sequence.is_over:
                self._append(sequence, token, now)
        return True

    def _append(self, sequence: Sequence, token: Token, now: float) -> None:
        speed = sequence.speed
        if sequence.answered is None:
            assert sequence.began is not None
            sequence.answered = now
            speed.prompt_seconds = now - sequence.began
        if token.id in sequence.ends:
            sequence.tokens.append(token.id)
        else:
            # Python takes no interrupt between these, which call no function.
            speed.tokens += 1
            speed.seconds = now - sequence.answered
            sequence.tokens += [token.id]
            sequence.output += [token]
        sequence.settle(self.context)
        sequence.notify()

    def _clock(self) -> float:
        """It stands still while shaders compile."""
        return time.perf_counter() - self._compile_seconds

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        compiled = len(self.model.runners), self.program.device.compiled
        yield
        if compiled != (len(self.model.runners), self.program.device.compiled):
            self._compile_seconds += time.perf_counter() - began
