"""What a sequence's options need beyond the plain draw that ends each step of the model."""

from collections import Counter
from functools import cached_property

import numpy as np

from etwgpu.errors import Error
from etwgpu.llm.engine import graphs
from etwgpu.llm.engine.models import Array
from etwgpu.llm.engine.sequence import Sequence
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.player import Pending
from etwgpu.runtime.program import Program

_GOLDEN = 0xD1B54A32D192ED03


def draw_inputs(sequences: list[Sequence]) -> list[Array]:
    """The temperatures and seeds for each one's next token. Its noise depends on nothing but its own seed."""
    seeds = [(s.seed + _GOLDEN * (s.length - s.prompt_length)) % 2**64 for s in sequences]
    temperatures = [sequence.sampling.temperature for sequence in sequences]
    return [np.array(temperatures, np.float32), np.array(seeds, np.uint64).view(np.int64)]


def _has_options(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(sampling.truncates or sampling.has_penalties or sampling.logit_bias or sequence.constraint)


class Sampler:
    """`choosing` has the sequences of the last step that get a token, by their rows. It has `count` rows."""

    def __init__(self, program: Program, board: graphs.Board) -> None:
        self._program = program
        self._board = board

    @cached_property
    def sampling(self) -> GraphRunner:
        return self._program.extra_executable(graphs.sampler(self._board))

    @cached_property
    def scoring(self) -> GraphRunner:
        return self._program.extra_executable(graphs.scorer(self._board))

    def runners_for(self, sequences: list[Sequence]) -> list[GraphRunner]:
        needed = [self.sampling] if any(map(_has_options, sequences)) else []
        return [*needed, self.scoring] if any(s.sampling.logprobs is not None for s in sequences) else needed

    def redraw(self, choosing: dict[int, Sequence], drawing: list[Array]) -> Pending | None:
        """Their earlier tokens must be known. `drawing` is what the step had of `draw_inputs`."""
        special = {row: sequence for row, sequence in choosing.items() if _has_options(sequence)}
        if not special:
            return None
        count, vocabulary = len(drawing[0]), self._board.vocabulary
        adjustments = {row: _adjustments(sequence) for row, sequence in special.items()}
        # Sizes that seldom change cost less.
        named = min(1 << max(map(len, adjustments.values())).bit_length(), vocabulary)
        tokens = np.full((count, named), -1, np.int32)
        changes = np.ones((count, named, 2), np.float32)
        allowed = np.full((count, self._board.words), -1, np.int32)
        groups = np.full((count, 1), vocabulary, np.int32)
        limits = np.tile(np.array([0, 1, 0], np.float32), (count, 1))
        sorted_count = 1
        for row, sequence in special.items():
            sampling = sequence.sampling
            if own := adjustments[row]:
                tokens[row, : len(own)] = list(own)
                changes[row, : len(own)] = list(own.values())
            if sampling.truncates:
                top_k = sampling.top_k if sampling.top_k < vocabulary else 0
                limits[row] = top_k, sampling.top_p, sampling.min_p
                sorted_count = max(sorted_count, top_k or (vocabulary if sampling.top_p < 1 else 1))
            if sequence.constraint:
                groups[row] = sequence.constraint.group or vocabulary
                try:
                    bits = sequence.constraint.allowed(sequence.answer)
                    allowed[row] = np.frombuffer(bits, np.int32, self._board.words)
                except Error as error:
                    sequence.error = error
        masks = [allowed, groups] if self._board.has_groups else [allowed]
        return self.sampling.start([tokens, changes, *masks, limits, sorted_count, *drawing])

    def score(self, choosing: dict[int, Sequence], count: int) -> Pending | None:
        is_wanted = any(sequence.sampling.logprobs is not None for sequence in choosing.values())
        return self.scoring.start([count]) if is_wanted else None


def _adjustments(sequence: Sequence) -> dict[int, tuple[float, float]]:
    """The repetition penalty and the bias of each token that has either."""
    sampling = sequence.sampling
    penalty = sampling.repetition_penalty
    found = dict.fromkeys(sequence.tokens, (penalty, 0.0)) if penalty != 1 else {}
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, times in Counter(sequence.answer).items():
            found[token] = penalty, -sampling.presence_penalty - times * sampling.frequency_penalty
    for token, bias in sampling.logit_bias.items():
        own_penalty, so_far = found.get(token, (1.0, 0.0))
        found[token] = own_penalty, so_far + bias
    return found
