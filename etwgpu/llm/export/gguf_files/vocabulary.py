"""The tokenizer that a GGUF file describes, and the tokens that end an answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import transformers
from tokenizers import pre_tokenizers
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from etwgpu.errors import ExportError

# By llama.cpp's names: further ways to split a text into words. transformers takes all of them for GPT-2's.
_LIKE_GPT2 = ("default", "gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "exaone4")
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# These take a word that is a token as it is, even if no merges lead to it.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken")
# A file names one end token, or two. Chat models use others as well, which llama.cpp knows by their text.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
)


def tokenizer_of(path: Path, metadata: Mapping[str, Any]) -> Any:
    """None if the file has none."""
    kind = metadata.get("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    split = metadata.get("tokenizer.ggml.pre", "default") if kind == "gpt2" else "default"
    if split not in (*GGUF_PRE_TOKENIZER_SPLITS, *_LIKE_GPT2, *_SINGLE_DIGITS):
        raise ExportError(
            f"{path} splits text by the rule {split}, which etwgpu does not know: "
            "use the model's Hugging Face checkpoint."
        )
    architecture, description, settings = get_gguf_tokenizer(str(path))
    backend, _ = convert_gguf_tokenizer(architecture, description)
    if split in _SINGLE_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if split in _WHOLE_WORDS:
        backend.model.ignore_merges = True
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()))
    known = {
        text: id for id, (text, kind) in enumerate(tokens) if kind != gguf.TokenType.NORMAL and text in _ENDS
    }
    if "<|return|>" in known:
        # There it only ends one of an answer's messages.
        known.pop("<|end|>", None)
    return [*(id for id in named if id is not None), *known.values()]
