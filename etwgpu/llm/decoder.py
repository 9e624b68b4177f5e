"""From tokens to tokens."""

import itertools
import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from etwgpu.errors import InputError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.program import Program

# Longer pieces of a prompt are no faster, and take more memory.
MAX_CHUNK = 512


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
    written again, and a step that was submitted in vain leaves no trace.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.speed = program, Speed()
        self._base = program.method().sole_executable
        graph = self._base.graph
        kinds = [spec.type for spec in graph.inputs if isinstance(spec.type, TensorType)]
        caches = [state.type.shape for state in graph.states if len(state.type.shape) == 4]
        if len(graph.inputs) != 2 or sorted(len(kind.shape) for kind in kinds) != [1, 2] or not caches:
            raise Unsupported(
                "This file is no language model: it must take tokens and positions, and keep a cache."
            )
        self._tokens, self._positions = sorted(kinds, key=lambda kind: -len(kind.shape))
        self._order = 1 if kinds[0] is self._tokens else -1
        declared = "get_max_context_len" in program.method_names
        self.context = int(program.method("get_max_context_len")() if declared else max(caches[0][1:3]))
        length = self._tokens.shape[1]
        if sym.low(length) > 1:
            raise Unsupported(
                f"This file takes at least {sym.low(length)} tokens a call; export it to take one."
            )
        self.chunk = min(sym.high(length), MAX_CHUNK)
        self._samplers: dict[int, GraphRunner] = {}
        self._cached: list[int] = []
        self._turn = 0

    def executable(self, sampling: Sampling) -> GraphRunner:
        """The model with the sampler as its last op."""
        base, top_k = self._base, 1 if sampling.temperature < 1e-6 else sampling.top_k
        if top_k not in self._samplers:
            while len(self._samplers) > 1:
                self._samplers.pop(next(iter(self._samplers))).close()
            graph = _with_sampler(base.graph, top_k, self._tokens.dtype)
            self._samplers[top_k] = self.program.extra_executable(graph)
        return self._samplers[top_k]

    def forget(self) -> None:
        """Use no earlier tokens again. Call it after anything else has run the program."""
        self._cached = []

    def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        ends: Collection[int] = (),
    ) -> Iterator[int]:
        """The tokens after `prompt`, up to one of `ends`. A known start of the prompt costs nothing."""
        prompt = list(map(int, prompt))
        if not prompt:
            raise InputError("The prompt is empty.")
        if len(prompt) > self.context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, but the context holds {self.context}. "
                "Shorten it, or export with a larger context."
            )
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens}, but must be 1 or more.")
        return self._generate(prompt, sampling, max_tokens or self.context + 1, ends)

    def _generate(
        self, prompt: list[int], sampling: Sampling, most: int, ends: Collection[int]
    ) -> Iterator[int]:
        executable, random = (
            self.executable(sampling),
            np.random.default_rng(sampling.seed and abs(sampling.seed)),
        )
        executable.prepare()
        self._turn = turn = self._turn + 1

        def start(tokens: Any, position: int, uniform: float) -> Pending:
            count = 1 if self._positions.shape == (1,) else tokens.shape[1]
            positions = np.arange(position, position + count, dtype=self._positions.dtype.numpy)
            settings = np.array([sampling.temperature, sampling.top_p, uniform], np.float32)
            return executable.start([*[tokens, positions][:: self._order], settings], keep=True)

        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, prompt[:-1]))
        known = self._cached = [token for token, _ in same]
        self.speed = speed = Speed(len(prompt) - len(known))
        began, uniform = time.perf_counter(), random.random(dtype=np.float32)
        for first in range(len(known), len(prompt), self.chunk):
            piece = prompt[first : first + self.chunk]
            current = start(np.array([piece], self._tokens.dtype.numpy), first, uniform)
            current.result()
            known += piece
        speed.prompt_seconds, began = time.perf_counter() - began, time.perf_counter()
        for position in itertools.count(len(prompt)):
            stop = "max_tokens" if speed.tokens + 1 == most else "full context" * (position == self.context)
            following = None if stop else start(current.kept[0], position, random.random(dtype=np.float32))
            token = int(np.asarray(current.result()[0]).item())
            if token in ends:
                speed.stop = "end of text"
                return
            known += [token] * (following is not None)
            speed.tokens, speed.seconds, speed.stop = speed.tokens + 1, time.perf_counter() - began, stop
            yield token
            if following is None:
                return
            if turn != self._turn:
                raise InputError("A later generation has taken over the cache. Start this one again.")
            current = following


def _with_sampler(graph: Graph, top_k: int, dtype: DType) -> Graph:
    defined = [part.id for parts in (graph.inputs, graph.constants, graph.states) for part in parts]
    settings = 1 + max(defined + [result or 0 for node in graph.nodes for result in node.results])
    nodes = [
        # Logits are [1, positions, tokens] or [1, tokens], and either way this takes the last row.
        Node("aten.select_copy.int", (graph.outputs[0], -2, -1), {}, (settings + 1,)),
        Node("etwgpu.sample.default", (Ref(settings + 1), Ref(settings), top_k), {}, (settings + 2,)),
        Node("aten._to_copy.default", (Ref(settings + 2),), {"dtype": dtype}, (settings + 3,)),
    ]
    inputs = [*graph.inputs, InputSpec(settings, "settings", TensorType(DType.float32, (3,)))]
    return replace(graph, inputs=inputs, nodes=graph.nodes + nodes, outputs=[Ref(settings + 3)])
