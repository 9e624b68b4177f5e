"""From text to text."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from etwgpu.errors import InputError
from etwgpu.llm import layout, room, sources
from etwgpu.llm.decoder import Decoder, Sampling, Speed
from etwgpu.llm.tokenizer import Tokenizer, pretrained, transformers
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.program import load


class LanguageModel:
    """A causal language model on the GPU. It has one cache, so a new generation ends any earlier one.

    Args:
        source: A Hugging Face hub id, a local folder, or a GGUF file as a path or as `owner/repo/file.gguf`.
            These are exported once, and the result is cached. Or a .pte, or a folder that `save` wrote.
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
        if (self.path / layout.PROGRAM).is_file() and not (self.path / "config.json").exists():
            self.path /= layout.PROGRAM
        if self.path.suffix != ".pte":

            def check_size(nbytes: int) -> None:
                room.require(get_device(loading.get("device")), nbytes)

            self.path = sources.exported(
                os.fspath(source), quantize, precision, context, progress, check_size
            )
        elif quantize or context or precision != "f32":
            raise InputError("A .pte is already exported, so quantize, precision and context cannot change.")
        self.program = load(self.path, **{"lazy": True, **loading})
        self._decoder = Decoder(self.program)
        if tokenizer is None and not any(self.path.parent.glob("tokenizer*")):
            raise InputError(f"There are no tokenizer files beside {self.path}. Name the model's tokenizer.")
        self._tokenizer_home = os.fspath(tokenizer or self.path.parent)
        self._tokenizer = Tokenizer(self._tokenizer_home)
        self._ends = set(layout.token_list(self._tokenizer.end_token))
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            settings = json.loads(self.path.with_name(layout.GENERATION_CONFIG).read_bytes())
            self._ends.update(layout.token_list(settings["eos_token_id"]))
        if layout.END_TOKENS in self.program.method_names:
            self._ends.update(layout.token_list(self.program.method(layout.END_TOKENS)()))
        progress(f"Loading it on {self.program.device.name}")

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer as transformers has it. Only this needs transformers."""
        return pretrained(transformers().AutoTokenizer, self._tokenizer_home, "a tokenizer")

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

        tokenizer = self._tokenizer
        if isinstance(prompt, str) and (raw or not tokenizer.template):
            ids = tokenizer.encode(prompt)
            # Whether a token starts with a space can depend on the one before.
            stream = DecodeStream(ids[-8:], skip_special_tokens=True)
        else:
            ids = tokenizer.encode_conversation(_messages(prompt))
            stream = DecodeStream(skip_special_tokens=True)
        return filter(None, (stream.step(tokenizer.backend, t) for t in self.generate_tokens(ids, **options)))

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

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `LanguageModel` runs with `tokenizers`, and without torch or transformers."""
        origin = self.path.with_name(layout.ORIGIN)
        files = self._tokenizer.files | {
            layout.GENERATION_CONFIG: json.dumps({"eos_token_id": sorted(self._ends)}).encode(),
            layout.ORIGIN: origin.read_bytes() if origin.is_file() else b"{}",
        }
        with sources.filling(Path(folder)) as partial:
            shutil.copyfile(self.path, partial / layout.PROGRAM)
            for name, content in files.items():
                (partial / name).write_bytes(content)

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
