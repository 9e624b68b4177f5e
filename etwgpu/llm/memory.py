"""Which tokens a model's states hold, and how far they can go back."""

import itertools
from collections.abc import Callable, Sequence

from etwgpu.llm import layout
from etwgpu.runtime.graphs.runner import GraphRunner

# A chat's next prompt repeats this one, but for the last few tokens, which only opened the answer.
MARK_BEFORE_END = 8


class Memory:
    """A cache of keys can go back to any token. A recurrent state can only go on, or back to a copy.

    Attributes:
        tokens: Those that the model has read.
        ahead: The token of a step that is submitted, if the generation may yet end without it.
    """

    def __init__(self, runner: GraphRunner) -> None:
        self.tokens: list[int] = []
        self.ahead: list[int] = []
        self._store = runner.store
        self._recurrent = [
            state.name for state in runner.graph.states if state.name.startswith(layout.RECURRENT)
        ]
        # How many tokens the copy of the recurrent states holds, and the function that puts it back.
        self._copy: tuple[int, Callable[[], None]] | None = None

    def clear(self) -> None:
        """The model itself clears its states at position 0."""
        self.tokens = []
        self.ahead = []
        self._copy = None

    def confirm(self) -> None:
        self.tokens += self.ahead
        self.ahead = []

    def rewind(self, wanted: Sequence[int]) -> None:
        """Keeps the longest start of `wanted` that it can."""
        if self._recurrent:
            self.confirm()
        self.ahead = []
        shared = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.tokens, wanted))
        )
        if not self._recurrent or shared == len(self.tokens):
            del self.tokens[shared:]
        elif self._copy and self._copy[0] <= shared:
            count, restore = self._copy
            restore()
            del self.tokens[count:]
        else:
            self.clear()

    def place_for_mark(self, prompt_length: int) -> int:
        """After how many tokens of a prompt to `mark`. It is negative for nowhere."""
        return prompt_length - MARK_BEFORE_END if self._recurrent and prompt_length > MARK_BEFORE_END else -1

    def mark(self) -> None:
        self._copy = len(self.tokens), self._store.snapshot(self._recurrent)
