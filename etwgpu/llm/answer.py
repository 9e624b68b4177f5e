"""The tokens of a sequence as text, up to a stop string, and as tool calls."""

import collections.abc
from collections.abc import Callable, Iterator
from typing import Any

from etwgpu.errors import InputError
from etwgpu.llm.engine.engine import Engine
from etwgpu.llm.engine.sequence import Sequence, Token
from etwgpu.llm.tools import Toolbox, ToolCall

MAX_STOPS = 16
MAX_STOP_LENGTH = 256


def stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop or []
    is_list = isinstance(stops, collections.abc.Sequence) and len(stops) <= MAX_STOPS
    if not is_list or not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise InputError(f"stop must be up to {MAX_STOPS} texts, each of 1 to {MAX_STOP_LENGTH} characters.")
    return list(stops)


class _Watch:
    """Passes text on until one of some marks, and holds back what may yet become one."""

    def __init__(self, marks: list[str]) -> None:
        self.marks = marks
        self.has_found = False
        # Once it has found one, all from there on.
        self.held = ""

    def add(self, text: str) -> str:
        text = self.held + text
        if self.has_found:
            cut = 0
        elif places := [text.index(mark) for mark in self.marks if mark in text]:
            self.has_found = True
            cut = min(places)
        else:
            begun = (n for n in range(len(text)) if any(mark.startswith(text[n:]) for mark in self.marks))
            cut = next(begun, len(text))
        self.held = text[cut:]
        return text[:cut]


class Answer(Iterator[str]):
    """An iterator over the pieces of an answer. It begins when the first is wanted, and ends when dropped.

    Attributes:
        text: The pieces so far.
        tokens: Those read so far, with their `id`, and if asked for their `logprob` and the `likeliest`.
        tool_calls: Once it has ended: each with the `name` of a tool and its `arguments`. They are no part of
            the text.
        speed: Its counts and times, and why it stopped.
    """

    def __init__(
        self,
        engine: Engine,
        sequence: Sequence,
        decode: Callable[[int], str | None],
        stops: list[str],
        toolbox: Toolbox | None = None,
        on_start: Callable[[], object] = lambda: None,
    ) -> None:
        self.sequence = sequence
        self.text = ""
        self.tokens: list[Token] = []
        self.tool_calls: list[ToolCall] = []
        self.speed = sequence.speed
        self.is_complete = False
        self._engine = engine
        self._decode = decode
        self._stops = _Watch(stops)
        self._toolbox = toolbox
        self._calls = _Watch([toolbox.dialect.marker or "{"] if toolbox else [])
        self._calls.has_found = bool(toolbox and toolbox.is_required)
        self._on_start: Callable[[], object] | None = on_start

    def __next__(self) -> str:
        sequence = self.sequence
        try:
            while not self.is_complete:
                self.start()
                self._engine.run_until(lambda: bool(sequence.output) or sequence.is_over)
                if piece := self.read(1):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __del__(self) -> None:
        self.close()

    def start(self) -> None:
        """Lets it run beside the others, before any of it is wanted."""
        if self._on_start:
            self._on_start()
            self._on_start = None
            self._engine.submit(self.sequence)

    def close(self) -> None:
        self.sequence.cancelled = True
        self.is_complete = True

    def read(self, most: int = -1) -> str:
        """The text of the tokens that have come, or of `most` of them. It does not wait."""
        sequence = self.sequence
        # First, since tokens may come at any time until then.
        was_over = sequence.is_over
        before = len(self.text)
        while sequence.output and most and not self._stops.has_found:
            most -= 1
            self.tokens.append(sequence.output.popleft())
            self._show(self._stops.add(self._decode(self.tokens[-1].id) or ""))
        if self._stops.has_found:
            self.speed.stop = "stop string"
            self._finish()
        elif was_over and not sequence.output:
            if sequence.error:
                raise sequence.error
            self._show(self._stops.held)
            self._finish()
        return self.text[before:]

    def _show(self, text: str) -> None:
        only_whole = self._toolbox and not self._toolbox.dialect.marker
        if only_whole and text.lstrip()[:1] not in ("", "{"):
            self._calls.marks = []
        self.text += self._calls.add(text)

    def _finish(self) -> None:
        if self._toolbox and self._calls.has_found:
            self.tool_calls = self._toolbox.calls_in(self._calls.held)
        if not self.tool_calls:
            self.text += self._calls.held
        self.close()
