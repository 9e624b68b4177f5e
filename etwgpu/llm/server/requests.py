"""The bodies of requests. The ranges of most options are checked where they are used."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from etwgpu.llm.engine.sequence import MAX_LOGPROBS
from etwgpu.llm.media.images import from_data_url

MAX_CHOICES = 32
_Tokens = Annotated[list[int], Field(fail_fast=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class Request(_Strict):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    temperature: float = Field(1.0, le=2)
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    response_format: dict[str, Any] | None = None
    user: str = ""

    def options(self, choice: int) -> dict[str, Any]:
        """Those of `LanguageModel.generate`."""
        names = ["max_tokens", "temperature", "top_k", "top_p", "min_p", "stop", "response_format"]
        names += ["repetition_penalty", "presence_penalty", "frequency_penalty"]
        return {name: getattr(self, name) for name in names} | {
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "seed": None if self.seed is None else self.seed % 2**64 + (choice << 64),
        }


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Url(_Strict):
    url: str
    detail: str = "auto"


class _Image(_Strict):
    type: Literal["image_url"]
    image_url: _Url


_Part = Annotated[_Text | _Image, Field(discriminator="type")]


class _Message(_Strict):
    # Clients send an answer's message back whole, and templates read fields of their own.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("it has no content")
        return self

    def plain(self) -> dict[str, Any]:
        content = _plain_content(self.content) if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role
        # Some templates take an empty list of tool calls for a call.
        others = {name: value for name, value in (self.model_extra or {}).items() if value != []}
        return {**others, "role": role, "content": content or ""}


def _plain_content(parts: list[_Text | _Image]) -> str | list[dict[str, Any]]:
    """An image goes on as bytes, so that nothing can take it for a path."""
    texts = [part.text for part in parts if isinstance(part, _Text)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [
        part.model_dump()
        if isinstance(part, _Text)
        else {"type": "image", "image": from_data_url(part.image_url.url, "An image_url")}
        for part in parts
    ]


class ChatRequest(Request):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    # These change no answer.
    metadata: dict[str, Any] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False

    @model_validator(mode="after")
    def _has_logprobs_for_its_top(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        return self

    def options(self, choice: int) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return super().options(choice) | {
            "max_tokens": self.max_tokens
            if self.max_completion_tokens is None
            else self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "template_options": effort | self.chat_template_kwargs,
        }


class CompletionRequest(Request):
    prompt: (
        str
        | _Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Tokens], Field(fail_fast=True)]
    )
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _is_possible(self) -> "CompletionRequest":
        if self.echo and self.logprobs is not None:
            raise ValueError("a prompt's tokens have no logprobs here, so those cannot go with echo")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the prompts times n are more than {MAX_CHOICES}")
        return self

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self, choice: int) -> dict[str, Any]:
        return super().options(choice) | {"logprobs": self.logprobs}
