"""Text to tokens, and conversations to text, without transformers."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from etwgpu.errors import Error, FormatError, InputError
from etwgpu.llm import layout


def transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise Error(
            "This model's tokenizer needs transformers: pip install tokenizers transformers"
        ) from error
    return transformers


def pretrained(kind: Any, source: str, what: str, **options: Any) -> Any:
    """No code that comes with a model is run."""
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"Cannot load {what} from {source}: {reason}") from error


class Tokenizer:
    """That of a hub id or a folder. transformers first puts any but our own folders into their final form.

    `files` has the contents of its files, by name.
    """

    def __init__(self, home: str) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError as error:
            raise Error("Generating text needs a tokenizer: pip install tokenizers") from error
        if Path(home, layout.ORIGIN).is_file():
            self.files = _read(Path(home))
        else:
            with tempfile.TemporaryDirectory() as folder:
                pretrained(transformers().AutoTokenizer, home, "a tokenizer").save_pretrained(folder)
                self.files = _read(Path(folder))
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(self.files[layout.TOKENIZER])
            settings = json.loads(self.files[layout.TOKENIZER_CONFIG])
            self.template = self.files.get(layout.CHAT_TEMPLATE, b"").decode()
        except Exception as error:
            raise FormatError(f"The tokenizer files of {home} are missing or damaged: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}

    @property
    def end_token(self) -> int | None:
        return self.backend.token_to_id(self.special["eos_token"]) if "eos_token" in self.special else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except (TypeError, UnicodeError) as error:
            raise InputError("The prompt is not valid Unicode.") from error

    def render(self, messages: Sequence[Mapping[str, Any]], /, **options: Any) -> str:
        """Up to where the assistant's answer begins. `options` go to the chat template."""
        try:
            if not self.template:
                return "".join(message["content"] for message in messages)
            usual = {"tools": None, "documents": None, "add_generation_prompt": True}
            return str(self._compiled.render(usual | options | self.special | {"messages": messages}))
        except Exception as error:
            raise InputError(f"These messages do not fit the model's chat template: {error}") from error

    @cached_property
    def _compiled(self) -> Any:
        from etwgpu.llm.chat_template import compiled

        return compiled(self.template)


def _read(folder: Path) -> dict[str, bytes]:
    paths = (folder / name for name in (layout.TOKENIZER, layout.TOKENIZER_CONFIG, layout.CHAT_TEMPLATE))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
