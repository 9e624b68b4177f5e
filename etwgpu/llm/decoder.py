"""From tokens to tokens."""

import contextlib
from collections.abc import Collection, Generator, Iterable

from etwgpu.llm.engine.engine import Engine
from etwgpu.llm.engine.scheduler import Step
from etwgpu.llm.engine.sequence import Sampling as Sampling
from etwgpu.llm.engine.sequence import Sequence
from etwgpu.llm.engine.sequence import Speed as Speed
from etwgpu.llm.layout import MAX_CHUNK as MAX_CHUNK
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.program import Program


class Decoder:
    """`limits` are those of an `Engine`. `speed` is that of the generation that began last."""

    def __init__(self, program: Program, *limits: int) -> None:
        self.program = program
        self.engine = Engine(program, *limits)
        self.context = self.engine.context
        self.chunk = self.engine.model.limits.chunk
        self.speed = Speed()

    def executable(self, sampling: Sampling) -> GraphRunner:
        """The graph that decodes one sequence. It is the same for any sampling."""
        return self.engine.model.runner(Step([Sequence([0], sampling)], 1, 0))

    def forget(self) -> None:
        """Use no earlier tokens again."""
        self.engine.forget()

    def generate(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        ends: Collection[int] = (),
    ) -> Generator[int, None, None]:
        """The tokens after `prompt`, up to one of `ends`. A known start of the prompt costs nothing."""
        return self._ids(self.engine.sequence(prompt, sampling, max_tokens, ends))

    def _ids(self, sequence: Sequence) -> Generator[int, None, None]:
        self.speed = sequence.speed
        with contextlib.closing(self.engine.stream(sequence)) as tokens:
            yield from (token.id for token in tokens)
