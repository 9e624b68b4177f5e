"""Fixtures: small random language models."""

import pytest
import tokenizers
import torch
import transformers

from etwgpu.llm import huggingface

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="session")
def small(export):
    """Makes a random model of a family. Its weights are large, so that every token depends on the context."""

    def small(family, **settings):
        torch.manual_seed(0)
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        config = transformers.AutoConfig.for_model(
            family, **SIZES | HEADS | tokens | settings, initializer_range=0.2
        )
        return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)

    return small


@pytest.fixture(scope="session")
def llama(small):
    """A model, and its file with a context of 64, which takes a prompt in pieces of 24."""
    model = small("llama", tie_word_embeddings=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface, "MAX_CHUNK", 24)
        return model, huggingface.export(model, 64).buffer


TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


@pytest.fixture(scope="module")
def chatty(small, tmp_path_factory):
    """The folder of a model with a tokenizer, and a function that gives eager's answer to a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Only printable letters, so that the text of an answer gives its tokens back.
    letters = [c for c in alphabet if c.isascii()]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    model, path = (
        small("llama", num_hidden_layers=1, vocab_size=len(letters), max_position_embeddings=64),
        tmp_path_factory.mktemp("model"),
    )
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)

    def answer(text, count):
        ids = torch.tensor([tokenizer.encode(text)])
        return tokenizer.decode(model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :])

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ETWGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield path, answer
