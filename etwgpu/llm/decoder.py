"""From tokens to tokens."""

import contextlib
import math
import operator
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.llm import layout
from etwgpu.llm.layout import MAX_CHUNK as MAX_CHUNK
from etwgpu.llm.memory import Memory
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.program import Program


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, fits, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number from 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
        ):
            if not fits:
                raise InputError(f"{name} is {getattr(self, name)}, but must be {wanted}.")


@dataclass
class Speed:
    """Of the last generation. `stop` is "end of text", "max_tokens", "full context", or empty until then."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    stop: str = ""


class Decoder:
    """Drives a `forward(tokens, positions)` that returns logits and keeps its cache in buffers.

    Positions come from here. So a row of the cache past the known tokens is never read before it is
    written again, and a step that was submitted in vain does no harm. `Memory` minds recurrent states.

    The cache belongs to the latest generation. Threads take turns at a prefill or a step, and a generation
    that has lost the cache, to another or to any other use of the program, raises.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.speed = Speed()
        self._base = program.method().sole_executable
        graph = self._base.graph
        kinds = [spec.type for spec in graph.inputs if isinstance(spec.type, TensorType)]
        caches = [state.type.shape for state in graph.states if len(state.type.shape) == 4]
        declared = layout.CONTEXT in program.method_names
        keeps_cache = caches or (declared and graph.states)
        if len(graph.inputs) != 2 or sorted(len(kind.shape) for kind in kinds) != [1, 2] or not keeps_cache:
            raise Unsupported(
                "This file is no language model: it must take tokens and positions, and keep a cache."
            )
        self._tokens, self._positions = sorted(kinds, key=lambda kind: -len(kind.shape))
        self._tokens_first = kinds[0] is self._tokens
        self.context = int(program.method(layout.CONTEXT)() if declared else max(caches[0][1:3]))
        has_long = layout.SHORT_CONTEXT in program.method_names
        self._short_context = int(program.method(layout.SHORT_CONTEXT)()) if has_long else self.context
        length = self._tokens.shape[1]
        if sym.low(length) > 1:
            raise Unsupported(
                f"This file takes at least {sym.low(length)} tokens a call; export it to take one."
            )
        self.chunk = min(sym.high(length), MAX_CHUNK)
        self._samplers: dict[tuple[int, bool], GraphRunner] = {}
        self._lock = threading.RLock()
        # It holds for as long as the program's state has this version.
        self._memory = Memory(self._base)
        self._version = program.state_version
        self._latest_generation = 0

    def executable(self, sampling: Sampling, length: int = 1) -> GraphRunner:
        """The model for a sequence of `length` tokens, with the sampler as its last op."""
        top_k = 1 if sampling.temperature < 1e-6 else sampling.top_k
        is_long = length > self._short_context
        with self._lock:
            if (top_k, is_long) not in self._samplers:
                while len(self._samplers) > 1:
                    self._samplers.pop(next(iter(self._samplers))).close()
                base = self.program.method(layout.LONG_FORWARD).sole_executable if is_long else self._base
                graph = _with_sampler(base.graph, top_k, self._tokens.dtype)
                self._samplers[top_k, is_long] = self.program.extra_executable(graph)
            return self._samplers[top_k, is_long]

    def forget(self) -> None:
        """Use no earlier tokens again. A generation that is under way ends with an error."""
        with self._lock:
            self._memory.clear()
            self._latest_generation += 1

    def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        ends: Collection[int] = (),
    ) -> Iterator[int]:
        """The tokens after `prompt`, up to one of `ends`. A known start of the prompt costs nothing."""
        tokens = _token_ids(prompt, self._tokens.dtype)
        if not tokens:
            raise InputError("The prompt is empty.")
        if len(tokens) > self.context:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, but the context holds {self.context}. "
                "Shorten it, or export with a larger context."
            )
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens}, but must be 1 or more.")
        return self._generate(tokens, sampling, max_tokens, ends)

    def _generate(
        self, prompt: list[int], sampling: Sampling, max_tokens: int | None, ends: Collection[int]
    ) -> Iterator[int]:
        random = np.random.default_rng(None if sampling.seed is None else abs(sampling.seed))
        # The first token belongs to the prefill's turn, so every generation gets at least that far.
        with self._turn():
            runner = self.executable(sampling, len(prompt))
            runner.prepare()
            number = self._take_over(prompt)
            self.speed = speed = Speed(len(prompt) - len(self._memory.tokens))
            began = time.perf_counter()
            current = self._prefill(runner, prompt, _settings(sampling, random))
            speed.prompt_seconds = time.perf_counter() - began
            began = time.perf_counter()
            stop = self._stop_reason(1, max_tokens)
            token, following = self._step(runner, current, None if stop else _settings(sampling, random))
        while token not in ends:
            speed.tokens += 1
            speed.seconds = time.perf_counter() - began
            speed.stop = stop
            yield token
            if following is None:
                return
            with self._lock:
                if number != self._latest_generation:
                    raise InputError("A later generation has taken over the cache. Start this one again.")
                with self._turn():
                    self._memory.confirm()
                    if len(sequence := self._memory.tokens) == self._short_context + 1:
                        # LongRoPE turns all keys differently from here on.
                        self._memory.clear()
                        runner = self.executable(sampling, len(sequence))
                        following = self._prefill(runner, sequence, _settings(sampling, random))
                    stop = self._stop_reason(speed.tokens + 1, max_tokens)
                    settings = None if stop else _settings(sampling, random)
                    token, following = self._step(runner, following, settings)
        speed.stop = "end of text"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Sole use of the cache. Whatever fails may have left any row half written."""
        with self._lock:
            try:
                yield
            except BaseException:
                self.forget()
                raise

    def _take_over(self, prompt: list[int]) -> int:
        """Keeps what the cache holds of the prompt's start, and gives the new generation's number."""
        version = self.program.state_version
        was_long = len(self._memory.tokens) > self._short_context
        if version != self._version or was_long != (len(prompt) > self._short_context):
            self._memory.clear()
        self._memory.rewind(prompt[:-1])
        self._version = version
        self._latest_generation += 1
        return self._latest_generation

    def _prefill(self, runner: GraphRunner, prompt: list[int], settings: NDArray[np.float32]) -> Pending:
        """Reads the rest of the prompt, which has at least one token."""
        memory = self._memory
        mark = memory.place_for_mark(len(prompt))
        earlier = None
        while True:
            done = len(memory.tokens)
            if done == mark:
                memory.mark()
            piece = prompt[done : mark if done < mark else None][: self.chunk]
            pending = self._start(runner, np.array([piece], self._tokens.dtype.numpy), settings)
            memory.tokens += piece
            # The GPU has the next piece before it ends this one.
            if earlier:
                earlier.result()
            earlier = pending
            if len(memory.tokens) == len(prompt):
                pending.result()
                return pending

    def _step(
        self, runner: GraphRunner, current: Pending, settings: NDArray[np.float32] | None
    ) -> tuple[int, Pending | None]:
        """The token of `current`. With `settings`, the step that reads it is submitted before it is known."""
        following = None if settings is None else self._start(runner, current.kept[0], settings)
        token = int(np.asarray(current.result()[0]).item())
        self._memory.ahead = [] if following is None else [token]
        # Checked last, since another thread may use the program at any time.
        if self.program.state_version != self._version:
            raise InputError("The program was reset or called during this generation. Start it again.")
        return token, following

    def _start(self, runner: GraphRunner, tokens: Any, settings: NDArray[np.float32]) -> Pending:
        """Submits `tokens` at the position after the cached ones."""
        first = len(self._memory.tokens)
        count = 1 if self._positions.shape == (1,) else tokens.shape[1]
        positions = np.arange(first, first + count, dtype=self._positions.dtype.numpy)
        inputs = [tokens, positions] if self._tokens_first else [positions, tokens]
        return runner.start([*inputs, settings], keep=True)

    def _stop_reason(self, made: int, max_tokens: int | None) -> str:
        """Why token number `made` is the last, if it is."""
        if made == max_tokens:
            return "max_tokens"
        if len(self._memory.tokens) == self.context:
            return "full context"
        return ""


def _token_ids(prompt: Sequence[int], dtype: DType) -> list[int]:
    if isinstance(prompt, str) or any(np.ndim(token) for token in prompt):
        raise InputError("The prompt must be one flat list of token ids. Generate for one prompt at a time.")
    try:
        tokens = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise InputError(f"The prompt must hold token ids, which are whole numbers: {error}.") from None
    for token in tokens:
        if not 0 <= token <= np.iinfo(dtype.numpy).max:
            raise InputError(f"The token id {token} is out of range.")
    return tokens


def _settings(sampling: Sampling, random: np.random.Generator) -> NDArray[np.float32]:
    """The sampler's input for one token."""
    return np.array([sampling.temperature, sampling.top_p, random.random(dtype=np.float32)], np.float32)


def _with_sampler(graph: Graph, top_k: int, dtype: DType) -> Graph:
    # No file has a negative id, so these are free without a look at its nodes.
    settings, row, token, result = range(-4, 0)
    nodes = [
        # Logits are [1, positions, tokens] or [1, tokens], and either way this takes the last row.
        Node("aten.select_copy.int", (graph.outputs[0], -2, -1), {}, (row,)),
        Node("etwgpu.sample.default", (Ref(row), Ref(settings), top_k), {}, (token,)),
        Node("aten._to_copy.default", (Ref(token),), {"dtype": dtype}, (result,)),
    ]
    inputs = [*graph.inputs, InputSpec(settings, "settings", TensorType(DType.float32, (3,)))]
    return replace(graph, inputs=inputs, nodes=graph.nodes + nodes, outputs=[Ref(result)])
