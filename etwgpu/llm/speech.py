"""From audio to text, as Whisper does it: each window starts where the last one's text ended."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from etwgpu.errors import InputError
from etwgpu.llm.engine.engine import Engine
from etwgpu.llm.engine.sequence import Constraint, Sampling, Source, Speed
from etwgpu.llm.media.audio import Floats, log_mel, read_audio

# A timestamp counts the encoder's positions, each of which has so many frames.
FRAMES_A_STEP = 2


class Settings:
    """From the export's `speech.json`. Languages are by their codes."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.rate: int = saved["rate"]
        self.window: int = saved["window"]
        self.hop: int = saved["hop"]
        self.frames: int = saved["frames"]
        self.filters = np.array(saved["mel_filters"], np.float32)
        self.languages = {name.strip("<|>"): id for name, id in (saved["lang_to_id"] or {}).items()}
        self.tasks: dict[str, int] = saved["task_to_id"] or {}
        self.never: list[int] = saved["suppress_tokens"] or []
        self.never_first: list[int] = saved["begin_suppress_tokens"] or []
        self.earlier_text: int | None = saved["prev_sot_token_id"]
        self.no_timestamps: int = saved["no_timestamps_token_id"]
        self.first_timestamp = self.no_timestamps + 1
        self.latest_start: int | None = saved["max_initial_timestamp_index"]


class Segment(NamedTuple):
    """In seconds."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Request:
    """`hint` has the tokens of some earlier text, whose spelling the model follows."""

    sampling: Sampling
    max_tokens: int | None = None
    language: str | None = None
    task: str = "transcribe"
    timestamps: bool = False
    hint: list[int] = field(default_factory=list)


class _Among:
    group = None

    def __init__(self, tokens: Collection[int], vocabulary: int) -> None:
        self._mask = np.isin(np.arange(vocabulary), list(tokens))

    def allowed(self, answer: list[int]) -> bytes:
        return _bits(self._mask)


class _Rules:
    """With `timestamps`, one opens each segment and one closes it, and none goes back."""

    def __init__(self, settings: Settings, vocabulary: int, end: int, timestamps: bool) -> None:
        self.group = settings.first_timestamp if timestamps else None
        self._settings = settings
        self._end = end
        self._mask = ~np.isin(np.arange(vocabulary), settings.never)

    def allowed(self, answer: list[int]) -> bytes:
        settings = self._settings
        first = settings.first_timestamp
        mask = self._mask.copy()
        if not answer:
            mask[[token for token in settings.never_first if token < len(mask)]] = False
        if self.group is None:
            return _bits(mask)
        mask[settings.no_timestamps] = False
        if not answer:
            mask[:first] = False
            if settings.latest_start is not None:
                mask[first + settings.latest_start + 1 :] = False
            return _bits(mask)
        latest = max(answer)
        if answer[-1] < first:
            mask[first : latest + 1] = False
        elif len(answer) == 1 or answer[-2] >= first:
            mask[first:] = False
        else:
            mask[: self._end] = False
            mask[first:latest] = False
        return _bits(mask)


def _bits(mask: Any) -> bytes:
    return np.packbits(mask, bitorder="little").tobytes() + bytes(3)


class Transcript(Iterator[str]):
    """An iterator over the texts of the segments. It begins when the first is wanted.

    Attributes:
        text: The pieces so far.
        segments: Those so far. Without timestamps, audio that fits one window is one segment.
        language: Its code, once that is known.
        duration: Of the audio, in seconds.
        speed: The counts and times of all its windows.
    """

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        audio: Any,
        request: Request,
        ends: Collection[int],
        decode: Callable[[int], str | None],
    ) -> None:
        codes = settings.languages or {"en": 0}
        if request.language not in (None, *codes):
            raise InputError(f"language is {request.language!r:.40}, but must be one of {', '.join(codes)}.")
        if request.task not in (tasks := settings.tasks or ["transcribe"]):
            raise InputError(f"task is {request.task!r:.40}, but must be one of {', '.join(tasks)}.")
        engine.sequence(engine.start_tokens, request.sampling, request.max_tokens, ends)
        samples = read_audio(audio, settings.rate)
        self.text = ""
        self.segments: list[Segment] = []
        self.language = request.language if settings.languages else "en"
        self.duration = len(samples) / settings.rate
        self.speed = Speed()
        self._engine = engine
        self._settings = settings
        self._request = request
        self._ends = ends
        self._decode = decode
        self._is_closed = False
        self._pieces = self._transcribe(samples)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """It ends at its next token. Any thread may call this."""
        self._is_closed = True

    def _transcribe(self, samples: Floats) -> Generator[str, None, None]:
        settings = self._settings
        padded = np.pad(samples, (0, max(settings.frames * settings.hop - len(samples), 0)))
        mel = log_mel(padded, settings.filters, settings.window, settings.hop)
        total = mel.shape[1]
        timestamps = self._request.timestamps or total > settings.frames
        rules = _Rules(settings, self._engine.vocabulary, min(self._ends), timestamps)
        seek = 0
        while seek < total and not self._is_closed:
            window = mel[None, :, seek : seek + settings.frames]
            count = window.shape[2]
            source = Source([np.pad(window, ((0, 0), (0, 0), (0, settings.frames - count)))])
            prompt = self._prompt(source, timestamps)
            tokens = self._generate(source, prompt, rules, self._request.sampling, self._request.max_tokens)
            parts, taken = _segments(tokens, settings.first_timestamp, count)
            for start, stop, own in parts:
                text = "".join(self._decode(token) or "" for token in own if token < settings.first_timestamp)
                times = (
                    min((seek + frame) * settings.hop / settings.rate, self.duration)
                    for frame in (start, stop)
                )
                if text:
                    self.text += text
                    self.segments.append(Segment(next(times), next(times), text))
                    yield text
            seek += taken

    def _prompt(self, source: Source, timestamps: bool) -> list[int]:
        settings = self._settings
        request = self._request
        prompt = list(self._engine.start_tokens[:1])
        if self.language is None:
            codes = {id: code for code, id in settings.languages.items()}
            found = self._generate(source, prompt, _Among(codes, self._engine.vocabulary), Sampling(), 1)
            self.language = codes[found[0]]
        if settings.languages:
            prompt += [settings.languages[self.language], settings.tasks[request.task]]
        if request.hint and settings.earlier_text is not None:
            prompt[:0] = [settings.earlier_text, *request.hint[1 - self._engine.context // 2 :]]
        return prompt if timestamps else [*prompt, settings.no_timestamps]

    def _generate(
        self, source: Source, prompt: list[int], rules: Constraint, sampling: Sampling, most: int | None
    ) -> list[int]:
        room = self._engine.context - len(prompt)
        sequence = self._engine.sequence(prompt, sampling, min(most or room, room), self._ends, source)
        sequence.constraint = rules
        tokens = []
        with contextlib.closing(self._engine.stream(sequence)) as stream:
            for token in stream:
                tokens.append(token.id)
                if self._is_closed:
                    break
        own = sequence.speed
        self.speed.prompt_tokens += own.prompt_tokens
        self.speed.prompt_seconds += own.prompt_seconds
        self.speed.tokens += own.tokens
        self.speed.seconds += own.seconds
        self.speed.stop = own.stop
        return tokens


def _segments(tokens: list[int], first: int, frames: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """A window's segments with their frames, and how many frames those cover.

    Two timestamps in a row part two segments. A last one that is not closed is left to the next window.
    """
    is_time = [token >= first for token in tokens]
    cuts = [n + 1 for n in range(len(tokens) - 1) if is_time[n] and is_time[n + 1]]

    def frame(token: int) -> int:
        return max(token - first, 0) * FRAMES_A_STEP

    if not cuts:
        return [(0, frame(max(tokens, default=0)) or frames, tokens)], frames
    is_whole = is_time[-2:] == [False, True]
    parts = [tokens[a:b] for a, b in itertools.pairwise([0, *cuts, len(tokens)] if is_whole else [0, *cuts])]
    covered = frames if is_whole else frame(parts[-1][-1])
    return [(frame(part[0]), frame(part[-1]), part) for part in parts], covered or frames
