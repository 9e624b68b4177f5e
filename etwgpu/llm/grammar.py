"""Holds an answer to a JSON schema, with llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from etwgpu.errors import Error, InputError

# A model that may write any whitespace can do so for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, what: str) -> str:
    """In llguidance's dialect of Lark."""
    if not isinstance(schema, Mapping):
        raise InputError(f"{what} must be a JSON object.")
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}.") from error


def of_response_format(wanted: Any) -> str | None:
    """The grammar for OpenAI's `response_format`, or None for any text."""
    kind = wanted.get("type") if isinstance(wanted, Mapping) else None
    if wanted is None or kind == "text":
        return None
    if kind == "json_object":
        return "start: " + json_rule({"type": "object"}, "")
    if kind == "json_schema" and isinstance(described := wanted.get("json_schema"), Mapping):
        return "start: " + json_rule(described.get("schema"), "The schema of response_format")
    raise InputError(
        'response_format must have the type "text", "json_object", or "json_schema" with a schema.'
    )


class Vocabulary:
    """The bytes of each token."""

    def __init__(self, tokenizer_json: bytes, size: int, ends: Collection[int]) -> None:
        try:
            import llguidance
        except ModuleNotFoundError as error:
            raise Error("A JSON schema or a required tool call needs: pip install llguidance") from error
        self._library = llguidance
        self._ends = sorted(end for end in ends if end < size)
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json.decode(), size, self._ends or None)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from error

    def bytes_of(self, token: int) -> bytes:
        # A special token starts with a byte that no text has.
        return self._tokenizer.decode_bytes([token]).removeprefix(b"\xff")

    def constraint(self, grammar: str) -> "GrammarConstraint":
        if not self._ends:
            raise InputError("This model has no end token, so it cannot end a value of JSON.")
        limits = self._library.LLParserLimits(verbose_errors=False)
        constraint = GrammarConstraint(
            self._library.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        )
        constraint.allowed([])
        return constraint


class GrammarConstraint:
    group = None

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._taken = 0

    def allowed(self, answer: list[int]) -> bytes:
        # After an interrupt, it starts again.
        taken, self._taken = self._taken, -1
        if taken < 0:
            self._matcher.reset()
        self._matcher.consume_tokens(answer[max(taken, 0) :])
        self._taken = len(answer)
        bits: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"The schema cannot be enforced: {reason:.300}")
        return bits
