"""From text to text."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from etwgpu.errors import InputError
from etwgpu.llm import sources
from etwgpu.llm.decoder import Decoder, Sampling, Speed
from etwgpu.runtime.program import load


class LanguageModel:
    """A causal language model on the GPU. It has one cache, so a new generation ends any earlier one.

    Args:
        source: A Hugging Face hub id, a local folder, or a .pte. The first two are exported once, and
            the result is cached.
        quantize: None, "int8-weights", "int4" or "8da4w".
        precision: "f32", or "f16", which halves the cache too.
        context: How many tokens the cache holds. By default 2,048, or the model's limit if that is less.
        tokenizer: A hub id or folder. By default the model's own, or for a .pte the files beside it.
        progress: Gets a line of text before each long step.
        **loading: Arguments for `etwgpu.load`, such as `device`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        precision: str = "f32",
        context: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        progress: Callable[[str], None] = lambda line: None,
        **loading: Any,
    ) -> None:
        self.path = Path(source)
        if self.path.suffix != ".pte":
            self.path = sources.exported(os.fspath(source), quantize, precision, context, progress)
        elif quantize or context or precision != "f32":
            raise InputError("A .pte is already exported, so quantize, precision and context cannot change.")
        self.program = load(self.path, **{"lazy": True, **loading})
        self._decoder = Decoder(self.program)
        if tokenizer is None and not any(self.path.parent.glob("tokenizer*")):
            raise InputError(f"There are no tokenizer files beside {self.path}. Name the model's tokenizer.")
        home = os.fspath(tokenizer or self.path.parent)
        self.tokenizer = sources.pretrained(sources.transformers().AutoTokenizer, home, "a tokenizer")
        self._ends = {self.tokenizer.eos_token_id}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            ends = json.loads(self.path.with_name("generation_config.json").read_bytes())["eos_token_id"]
            self._ends.update(ends if isinstance(ends, list) else [ends])
        progress(f"Loading it on {self.program.device.name}")

    @property
    def context(self) -> int:
        return self._decoder.context

    @property
    def speed(self) -> Speed:
        return self._decoder.speed

    def generate(
        self, prompt: str | Sequence[Mapping[str, str]], *, raw: bool = False, **options: Any
    ) -> Iterator[str]:
        """Yield the answer piece by piece. `options` are those of `generate_tokens`.

        A text is one message from the user, unless `raw` is set or the model has no chat template. A list
        of messages with "role" and "content" is a conversation, whose earlier turns stay in the cache.
        """
        from tokenizers.decoders import DecodeStream

        if isinstance(prompt, str) and (raw or not self.tokenizer.chat_template):
            ids = self.tokenizer.encode(prompt, verbose=False)
            # Whether a token starts with a space can depend on the one before.
            stream = DecodeStream(ids[-8:], skip_special_tokens=True)
        else:
            text = self._conversation(_messages(prompt))
            ids = self.tokenizer.encode(
                text, add_special_tokens=not self.tokenizer.chat_template, verbose=False
            )
            stream = DecodeStream(skip_special_tokens=True)
        pieces = (
            stream.step(self.tokenizer.backend_tokenizer, t) for t in self.generate_tokens(ids, **options)
        )
        return filter(None, pieces)

    def generate_tokens(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 50,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yield tokens until the text ends, the context is full, or there are `max_tokens`.

        A temperature of 0 is greedy, and a `top_k` of 0 keeps every token.
        """
        return self._decoder.generate(
            prompt, Sampling(temperature, top_k, top_p, seed), max_tokens, self._ends
        )

    def _conversation(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            if not self.tokenizer.chat_template:
                return "".join(message["content"] for message in messages)
            return str(
                self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
            )
        except Exception as error:
            raise InputError(f"These messages do not fit the model's chat template: {error}") from error

    def close(self) -> None:
        self.program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _messages(prompt: str | Sequence[Mapping[str, str]]) -> list[Mapping[str, str]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Iterable) or isinstance(prompt, Mapping | bytes):
        raise InputError(
            f"The prompt is a {type(prompt).__name__}, but must be a text or a list of messages."
        )
    messages = list(prompt)
    if not messages:
        raise InputError("The prompt is empty.")
    for message in messages:
        if not isinstance(message, Mapping):
            raise InputError(
                f"The prompt holds a {type(message).__name__} in place of a message with role and content. "
                "Pass one text or one conversation at a time."
            )
    return messages
