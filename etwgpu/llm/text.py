"""From text to text."""

import contextlib
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from etwgpu.errors import FormatError, InputError
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.llm import grammar, layout, room, sources, speech, vision
from etwgpu.llm.answer import Answer, stop_strings
from etwgpu.llm.decoder import Decoder
from etwgpu.llm.engine import sequence
from etwgpu.llm.engine.engine import DEFAULT_CACHE_BYTES, DEFAULT_SEQUENCES
from etwgpu.llm.engine.sequence import Sampling, Speed
from etwgpu.llm.media.inputs import name_of
from etwgpu.llm.tokenizer import Tokenizer, pretrained, transformers
from etwgpu.llm.tools import Dialect, Message, Toolbox, dialect_of
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.program import load

T = TypeVar("T")

# A text with more characters than this for each token of the context is likely too long.
_CHARACTERS_A_TOKEN = 16


class LanguageModel:
    """A model that writes text, on the GPU. Its generations run together, from any threads.

    It is a causal language model, which may take images too, or an encoder-decoder for text or speech.

    Args:
        source: A Hugging Face hub id, a local folder, or a GGUF file as a path or as `owner/repo/file.gguf`.
            These are exported once, and the result is cached. Or a .pte, or a folder that `save` wrote.
        quantize: None, "int8-weights", "int4" or "8da4w".
        precision: "f32", or "f16", which halves the cache too.
        context: The most tokens of a prompt with its answer. By default 2,048, or the model's limit if less.
        tokenizer: A hub id or folder. By default the model's own, or for a .pte the files beside it.
        max_sequences: How many generations run at once. More wait.
        cache_bytes: The size of the cache that they share. It always holds one whole context.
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
        max_sequences: int = DEFAULT_SEQUENCES,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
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
        self._decoder = Decoder(self.program, max_sequences, cache_bytes)
        self.engine = self._decoder.engine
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
        self._vision = self._settings(
            layout.VISION, layout.ENCODE_PICTURE, lambda saved: vision.Settings(**saved)
        )
        self._speech = None
        if self.engine.start_tokens and self._encodes_floats():
            self._speech = self._settings(layout.SPEECH, layout.ENCODE, speech.Settings)
        progress(f"Loading it on {self.program.device.name}")

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer as transformers has it. Only this needs transformers."""
        return pretrained(transformers().AutoTokenizer, self._tokenizer_home, "a tokenizer")

    @cached_property
    def vocabulary(self) -> grammar.Vocabulary:
        return grammar.Vocabulary(self._tokenizer.files[layout.TOKENIZER], self.engine.vocabulary, self._ends)

    @property
    def context(self) -> int:
        return self.engine.context

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._ends)

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    @property
    def takes_audio(self) -> bool:
        return self._speech is not None

    @property
    def speed(self) -> Speed:
        """Of the generation that began last."""
        return self._decoder.speed

    @overload
    def generate(self, prompt: str | Sequence[Message], *, audio: None = None, **options: Any) -> Answer: ...

    @overload
    def generate(self, prompt: str | None = None, *, audio: Any, **options: Any) -> speech.Transcript: ...

    def generate(
        self, prompt: Any = None, *, audio: Any = None, **options: Any
    ) -> Answer | speech.Transcript:
        """Yield the answer piece by piece. `options` are those of `generate_tokens`, and the following.

        A text is one message from the user, unless `raw` is set or the model has no chat template. A list
        of messages with "role" and "content" is a conversation, whose earlier turns stay in the cache.
        `tools`, `tool_choice`, `stop` and `response_format` are as in OpenAI's API. `template_options` go to
        the chat template, such as `enable_thinking`. `images` are paths or arrays, for the last message.

        With `audio`, a path or an array, it gives a transcript, and a prompt is text that came before.
        The options are then `language`, `task`, `timestamps`, and those of `generate_tokens`.
        """
        return self._reply(prompt, **options) if audio is None else self._transcribe(audio, prompt, **options)

    def _reply(
        self,
        prompt: str | Sequence[Message] | None,
        *,
        images: Any = (),
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        response_format: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Answer:
        self._refuse_text_for_speech()
        tokenizer = self._tokenizer
        has_images = images is not None and not (isinstance(images, list | tuple) and not images)
        if has_images and raw:
            raise InputError("Images need the chat template, so they cannot go with raw.")
        uses_tools = bool(tools) or tool_choice is not None
        if isinstance(prompt, str) and (raw or not tokenizer.template) and not uses_tools and not has_images:
            return self.complete(prompt, stop=stop, response_format=response_format, **options)
        messages = _messages("" if prompt is None and has_images else prompt)
        if has_images:
            messages = vision.with_images(messages, images)
        if not self._vision and vision.has_images(messages):
            first = images[0] if isinstance(images, list | tuple) and images else images
            raise InputError(f"This model takes only text, but got {name_of(first, 'an image'):.200}.")
        variables = dict(template_options or {})
        rules = grammar.of_response_format(response_format)
        toolbox = None
        if uses_tools or any(
            message.get("tool_calls") or message.get("role") == "tool" for message in messages
        ):
            toolbox = Toolbox(tools or [], tool_choice, self._dialect)
            messages = toolbox.conversation(messages)
            if toolbox.dialect.is_native and toolbox.functions:
                variables["tools"] = toolbox.tools
        messages, pictures = vision.split_images(messages) if self._vision else (messages, [])
        text = tokenizer.render(messages, **variables)
        if toolbox and toolbox.is_required:
            text += toolbox.dialect.opening
            rules = toolbox.grammar()
        elif toolbox and not toolbox.functions:
            toolbox = None
        elif toolbox and rules:
            rules = toolbox.grammar(tokenizer.encode(toolbox.dialect.opening, False), otherwise=rules)
        ids = self._encoded(text, add_special_tokens=not tokenizer.template)
        if self._vision and pictures:
            found = vision.prompt_of(self._vision, vision.processed(self._processor, text, pictures))
            own = self._sequence(found.tokens, **options)
            own.pictures, own.rotary = found.pictures, found.rotary
        else:
            own = self._sequence(ids, **options)
        return self._answer(own, [], stop, rules, toolbox)

    def _transcribe(
        self,
        audio: Any,
        hint: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        max_tokens: int | None = None,
        **sampling: Any,
    ) -> speech.Transcript:
        from tokenizers.decoders import DecodeStream

        if not self._speech:
            raise InputError(f"This model takes no audio, but got {name_of(audio, 'some')}.")
        if unknown := sampling.keys() - {field.name for field in fields(Sampling)}:
            raise InputError(f"{min(unknown)} is no option for audio.")
        if not isinstance(hint, str | None):
            raise InputError("With audio, the prompt must be a text.")
        earlier = (
            self._tokenizer.encode(" " + hint.strip()[-_CHARACTERS_A_TOKEN * self.context :], False)
            if hint
            else []
        )
        request = speech.Request(Sampling(**sampling), max_tokens, language, task, timestamps, earlier)
        decode = partial(DecodeStream(skip_special_tokens=True).step, self._tokenizer.backend)
        transcript = speech.Transcript(self.engine, self._speech, audio, request, self._ends, decode)
        self._decoder.speed = transcript.speed
        return transcript

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        stop: str | Sequence[str] | None = None,
        response_format: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Answer:
        """Like `generate` with `raw`. It takes token ids too."""
        self._refuse_text_for_speech()
        own = self._sequence(self._encoded(prompt) if isinstance(prompt, str) else prompt, **options)
        # Whether a token starts with a space can depend on the one before.
        return self._answer(own, own.tokens[-8:], stop, grammar.of_response_format(response_format))

    def generate_batch(self, prompts: Iterable[str | Sequence[Message]], **options: Any) -> list[str]:
        """The answers to these prompts, in their order. `options` are those of `generate`."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of texts or of conversations.")
        answers = [self._reply(prompt, **options) for prompt in prompts]
        unfinished = set(answers)
        # Each is read as its tokens come, so that it ends at its stop string.
        due: deque[Answer] = deque()
        try:
            for answer in answers:
                answer.sequence.notify = partial(due.append, answer)
                answer.start()
            while unfinished:
                self.engine.run_until(lambda: bool(due))
                if (answer := due.popleft()) in unfinished:
                    answer.read()
                if answer.is_complete:
                    unfinished.discard(answer)
        finally:
            for answer in answers:
                answer.close()
        return [answer.text for answer in answers]

    def generate_tokens(
        self, prompt: Sequence[int], *, max_tokens: int | None = None, **options: Any
    ) -> Iterator[int]:
        """Yield tokens until the text ends, the context is full, or there are `max_tokens`.

        The other `options` are `temperature` (0, which is greedy), `top_k` (50; 0 keeps every token),
        `top_p`, `min_p`, `seed`, `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `logit_bias`
        and `logprobs`.
        """
        self._refuse_text_for_speech()
        return self._decoder.generate(prompt, Sampling(**options), max_tokens, self._ends)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `LanguageModel` runs with `tokenizers`, and without torch or transformers."""
        origin = self.path.with_name(layout.ORIGIN)
        files = self._tokenizer.files | {
            layout.GENERATION_CONFIG: json.dumps({"eos_token_id": sorted(self._ends)}).encode(),
            layout.ORIGIN: origin.read_bytes() if origin.is_file() else b"{}",
        }
        beside = (self.path.with_name(name) for name in layout.MEDIA_FILES)
        files |= {path.name: path.read_bytes() for path in beside if path.is_file()}
        with sources.filling(Path(folder)) as unfinished:
            shutil.copyfile(self.path, unfinished / layout.PROGRAM)
            for name, content in files.items():
                (unfinished / name).write_bytes(content)

    @cached_property
    def _dialect(self) -> Dialect:
        return dialect_of(self._tokenizer.render)

    @cached_property
    def _processor(self) -> Any:
        return pretrained(transformers().AutoProcessor, os.fspath(self.path.parent), "a processor")

    def _settings(self, name: str, method: str, kind: Callable[[Any], T]) -> T | None:
        """Those in the file of that name, which a model with that method needs."""
        if method not in self.program.method_names:
            return None
        try:
            return kind(json.loads(self.path.with_name(name).read_bytes()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(f"The {name} beside {self.path} is missing or damaged: {error}") from error

    def _encodes_floats(self) -> bool:
        source = self.program.method(layout.ENCODE).signature.inputs[0].type
        return isinstance(source, TensorType) and source.dtype is DType.float32

    def _refuse_text_for_speech(self) -> None:
        if self._speech:
            raise InputError("This model transcribes speech, so it needs audio.")

    def _encoded(self, text: str, add_special_tokens: bool = True) -> list[int]:
        start = text[: _CHARACTERS_A_TOKEN * self.context]
        ids = self._tokenizer.encode(start, add_special_tokens)
        if start == text:
            return ids
        # The cut may have split a word into more tokens.
        if len(ids) > 2 * self.context:
            raise InputError(
                f"The prompt has over {len(ids)} tokens, but the context holds {self.context}. "
                "Shorten it, or export with a larger context."
            )
        return self._tokenizer.encode(text, add_special_tokens)

    def _sequence(
        self, ids: Sequence[int], max_tokens: int | None = None, **sampling: Any
    ) -> sequence.Sequence:
        return self.engine.sequence(ids, Sampling(**sampling), max_tokens, self._ends)

    def _answer(
        self,
        own: sequence.Sequence,
        before: list[int],
        stop: Any,
        rules: str | None,
        toolbox: Toolbox | None = None,
    ) -> Answer:
        from tokenizers.decoders import DecodeStream

        stops = stop_strings(stop)
        if rules:
            own.constraint = self.vocabulary.constraint(rules)
        # A call may start with a special token.
        stream = DecodeStream(before or None, skip_special_tokens=not toolbox)

        def on_start() -> None:
            self._decoder.speed = own.speed

        return Answer(
            self.engine, own, partial(stream.step, self._tokenizer.backend), stops, toolbox, on_start
        )

    def close(self) -> None:
        self.program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _messages(prompt: Any) -> list[Message]:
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
