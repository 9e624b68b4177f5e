"""Answers in the shapes that OpenAI's API gives them, whole or as chunks."""

import abc
import json
import math
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from etwgpu.llm.answer import Answer
from etwgpu.llm.engine.sequence import Token
from etwgpu.llm.server.requests import ChatRequest, CompletionRequest, Request

Json: TypeAlias = dict[str, Any]
# What OpenAI gives for a token that is out of the question. JSON has no infinity.
_UNLIKELY = -9999.0


class Reply(abc.ABC):
    """`request.n` answers to each prompt. `bytes_of` gives a token's."""

    kind: str
    chunk_kind: str
    id_prefix: str

    def __init__(
        self, request: Request, answers: list[Answer], model: str, bytes_of: Callable[[int], bytes]
    ) -> None:
        self.request = request
        self.answers = answers
        self._bytes_of = bytes_of
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        # Of each answer, how many tokens the chunks so far have had.
        self._sent = [0] * len(answers)

    def whole(self) -> Json:
        choices = [self._choice(index, answer) for index, answer in enumerate(self.answers)]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self.answers)):
            if opening := self._opening(index):
                yield self._chunk({"index": index, **opening, "logprobs": None, "finish_reason": None})

    def next_chunks(self) -> Iterator[Json]:
        """Reads what has come."""
        for index, answer in enumerate(self.answers):
            if not answer.is_complete and ((text := answer.read()) or answer.is_complete):
                first, self._sent[index] = self._sent[index], len(answer.tokens)
                yield from map(self._chunk, self._deltas(index, answer, text, first))

    def last_chunks(self) -> Iterator[Json]:
        if self.request.stream_options.include_usage:
            yield {**self._chunk(), "usage": self._usage()}

    @abc.abstractmethod
    def _choice(self, index: int, answer: Answer) -> Json: ...

    @abc.abstractmethod
    def _opening(self, index: int) -> Json:
        """Of a stream."""

    @abc.abstractmethod
    def _deltas(self, index: int, answer: Answer, text: str, first: int) -> Iterator[Json]:
        """For some more text, from the token `first` on."""

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self.request.stream_options.include_usage else {}
        return {**self._head, "object": self.chunk_kind, "choices": choices, **usage}

    def _usage(self) -> Json:
        firsts = self.answers[:: self.request.n]
        prompt = sum(answer.sequence.prompt_tokens for answer in firsts)
        made = sum(len(answer.tokens) + (answer.speed.stop == "end of text") for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": prompt - sum(a.speed.prompt_tokens for a in firsts)},
        }

    def _text_of(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


class ChatReply(Reply):
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    id_prefix = "chatcmpl-"
    request: ChatRequest

    def _choice(self, index: int, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.tool_calls:
            message |= {"content": answer.text.strip() or None, "tool_calls": self._calls(answer)}
        logprobs = self._logprobs(answer.tokens)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": _reason(answer)}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _deltas(self, index: int, answer: Answer, text: str, first: int) -> Iterator[Json]:
        plain = {"index": index, "logprobs": None, "finish_reason": None}
        tokens = answer.tokens[first:]
        if text or (tokens and self.request.logprobs):
            yield plain | {"delta": {"content": text}, "logprobs": self._logprobs(tokens)}
        if answer.is_complete:
            for number, call in enumerate(self._calls(answer)):
                yield plain | {"delta": {"tool_calls": [{"index": number, **call}]}}
            yield plain | {"delta": {}, "finish_reason": _reason(answer)}

    def _calls(self, answer: Answer) -> list[Json]:
        return [
            # Some chat templates take only ids of nine letters and digits.
            {
                "id": uuid.uuid4().hex[:9],
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in answer.tool_calls[: None if self.request.parallel_tool_calls else 1]
        ]

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self._text_of(token),
                "logprob": _finite(logprob),
                "bytes": list(self._bytes_of(token)),
            }

        if not self.request.logprobs:
            return None
        content = [
            entry(t.id, t.logprob) | {"top_logprobs": [entry(*pair) for pair in t.likeliest]} for t in tokens
        ]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    kind = chunk_kind = "text_completion"
    id_prefix = "cmpl-"
    request: CompletionRequest

    def __init__(
        self, request: Request, answers: list[Answer], model: str, bytes_of: Callable[[int], bytes]
    ) -> None:
        super().__init__(request, answers, model, bytes_of)
        # Of each answer, where in its text the next token to report starts.
        self._offsets = [0] * len(answers)

    def _choice(self, index: int, answer: Answer) -> Json:
        return next(self._deltas(index, answer, self._opening(index).get("text", "") + answer.text, 0))

    def _opening(self, index: int) -> Json:
        if not self.request.echo:
            return {}
        prompt = self.request.prompts[index // self.request.n]
        return {
            "text": prompt
            if isinstance(prompt, str)
            else b"".join(map(self._bytes_of, prompt)).decode(errors="replace")
        }

    def _deltas(self, index: int, answer: Answer, text: str, first: int) -> Iterator[Json]:
        logprobs = None if self.request.logprobs is None else self._logprobs(index, answer.tokens[first:])
        reason = _reason(answer) if answer.is_complete else None
        yield {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # Each character has one byte that does not continue another.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._bytes_of(token.id))
        tops = ((*token.likeliest, (token.id, token.logprob)) for token in tokens)
        return {
            "tokens": [self._text_of(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [{self._text_of(id): _finite(logprob) for id, logprob in top} for top in tops],
            "text_offset": offsets,
        }


def _reason(answer: Answer) -> str:
    if answer.tool_calls:
        return "tool_calls"
    return "length" if answer.speed.stop in ("max_tokens", "full context") else "stop"


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _UNLIKELY
