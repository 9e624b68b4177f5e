"""A request, and how far it has come."""

import hashlib
import math
import numbers
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from etwgpu.errors import InputError

MAX_LOGPROBS = 20


def require(name: str, value: object, kind: type, fits: Callable[[float], bool], wanted: str) -> None:
    """Checks an option that is a number."""
    if not isinstance(value, kind) or not fits(value):  # type: ignore[arg-type]
        raise InputError(f"{name} is {value!r:.60}, but must be {wanted}.")


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 keeps every token.

    The repetition penalty counts the prompt too, and the other two only the answer. `logprobs` is how many
    likely tokens to report beside the chosen one.
    """

    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None

    def __post_init__(self) -> None:
        real, whole = numbers.Real, numbers.Integral
        require("temperature", self.temperature, real, lambda x: 0 <= x < 1e30, "0 or more")
        require("top_k", self.top_k, whole, lambda x: x >= 0, "a whole number from 0")
        require("top_p", self.top_p, real, lambda x: 0 < x <= 1, "above 0 and at most 1")
        require("min_p", self.min_p, real, lambda x: 0 <= x <= 1, "from 0 to 1")
        require(
            "repetition_penalty", self.repetition_penalty, real, lambda x: 0.01 <= x <= 100, "0.01 to 100"
        )
        require("presence_penalty", self.presence_penalty, real, lambda x: -2 <= x <= 2, "from -2 to 2")
        require("frequency_penalty", self.frequency_penalty, real, lambda x: -2 <= x <= 2, "from -2 to 2")
        if self.seed is not None:
            require("seed", self.seed, whole, lambda x: True, "a whole number")
        if self.logprobs is not None:
            wanted = f"a whole number from 0 to {MAX_LOGPROBS}"
            require("logprobs", self.logprobs, whole, lambda x: 0 <= x <= MAX_LOGPROBS, wanted)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers.")
        for token, bias in self.logit_bias.items():
            require("A token of logit_bias", token, whole, lambda x: x >= 0, "a token id")
            require("A logit bias", bias, real, lambda x: -100 <= x <= 100, "from -100 to 100")

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class Constraint(Protocol):
    @property
    def group(self) -> int | None:
        """If the tokens from this one on are together likelier than any one before, only they may follow."""

    def allowed(self, answer: list[int]) -> bytes:
        """A bit for each token that may follow. `answer` only ever grows."""


class Token(NamedTuple):
    """If they were asked for, the model's own log probabilities: of this token, and of the likeliest."""

    id: int
    logprob: float = math.nan
    likeliest: tuple[tuple[int, float], ...] = ()


@dataclass
class Speed:
    """Of a generation. `stop` says why it ended: "end of text", "max_tokens", "full context", "stop string".

    `prompt_tokens` are those that the cache did not have.
    """

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    stop: str = ""


@dataclass(eq=False)
class Source:
    """The inputs of an encoder. `length` counts those that are tokens."""

    inputs: list[NDArray[Any]]
    length: int = 0

    def __post_init__(self) -> None:
        digest = hashlib.sha256()
        for array in self.inputs:
            digest.update(f"{array.shape}".encode() + array.tobytes())
        self.digest = digest.digest()


class Picture(NamedTuple):
    """Its features take the place of the prompt's tokens from `start` to `stop`."""

    source: Source
    start: int
    stop: int


@dataclass(eq=False)
class Sequence:
    """The engine adds to `output`, and ends it by setting `error` or `speed.stop`. Then it calls `notify`."""

    # The prompt, and then the answer so far.
    tokens: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    ends: Collection[int] = ()
    constraint: Constraint | None = None
    # What an encoder-decoder attends to.
    source: Source | None = None
    # In their order. Text follows the last. With them, `rotary` may have three positions for each token.
    pictures: list[Picture] = field(default_factory=list)
    rotary: NDArray[np.int64] | None = None
    notify: Callable[[], object] = lambda: None
    output: deque[Token] = field(default_factory=deque)
    speed: Speed = field(default_factory=Speed)
    error: Exception | None = None
    cancelled: bool = False
    # With the number of a token, it gives that token's noise.
    seed: int = 0
    # How many tokens the cache has, or will have after the steps that are submitted.
    fed: int = 0
    # If a step that is submitted chooses the next token: this sequence's row in it.
    pending: int | None = None
    # By the engine's clock: when the prompt was begun, and when the first token came.
    began: float | None = None
    answered: float | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_over(self) -> bool:
        return self.cancelled or bool(self.speed.stop) or self.error is not None

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def prompt_tokens(self) -> int:
        """With those that an encoder reads."""
        return self.prompt_length + (self.source.length if self.source else 0)

    @property
    def length(self) -> int:
        """With the token that is pending."""
        return len(self.tokens) + (self.pending is not None)

    def identity(self, position: int) -> Hashable:
        """Two sequences that are equal in this up to a position compute the same there."""
        source = self.source if position == 0 else None
        source = next((picture.source for picture in self.pictures if picture.start == position), source)
        return (self.tokens[position], source.digest) if source else self.tokens[position]

    def pictures_in(self, start: int, stop: int) -> list[Picture]:
        return [picture for picture in self.pictures if picture.start < stop and start < picture.stop]

    def positions(self, start: int, stop: int) -> NDArray[np.int64]:
        """Of RoPE, along each of its three axes. Those of text are equal."""
        places = np.arange(start, stop)
        if self.rotary is None:
            return np.tile(places, (3, 1))
        last = self.prompt_length - 1
        found: NDArray[np.int64] = self.rotary[:, np.minimum(places, last)] + np.maximum(places - last, 0)
        return found

    def settle(self, context: int) -> None:
        """Ends it if its last token does. None may be pending."""
        has_ended = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.ends
        self.speed.stop = self.speed.stop or ("end of text" if has_ended else self.limit_reached(context))

    def limit_reached(self, context: int) -> str:
        """Why no token may follow these."""
        if self.length - self.prompt_length == self.max_tokens:
            return "max_tokens"
        return "full context" if self.length > context else ""
