"""Small random language models, and fixtures of them."""

import itertools
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from etwgpu.llm import layout, sources
from etwgpu.llm.decoder import Decoder
from etwgpu.llm.recipe import Recipe
from etwgpu.testing.tolerance import relative_error
from tests.drivers import did_not_run

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


def random_model(family, **settings):
    """Its weights are large, so that every token depends on the context. No norm or bias is neutral."""
    torch.manual_seed(0)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(
        family, **SIZES | HEADS | tokens | {"initializer_range": 0.2} | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.state_dict().values():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    return model


def random_weights(model):
    """Each layer keeps about the scale of its input, and no norm or bias is neutral."""
    torch.manual_seed(0)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.dim() > 1:
            weight.normal_(std=2 * weight[0].numel() ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
    return model


def letters():
    """A tokenizer of printable letters only, so that the text of an answer gives its tokens back."""
    alphabet = [c for c in sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) if c.isascii()]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)


def saved(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or letters()).save_pretrained(folder)
    return folder


def exported(source, context=64, chunk=24, **recipe):
    """The .pte of a folder or a GGUF file, beside it. It takes a prompt in pieces of `chunk`."""
    folder = source.with_name(f"{source.name}-exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "MAX_CHUNK", chunk)
        sources.export(Recipe(str(source), context=context, **recipe), folder, lambda line: None)
    return folder / layout.PROGRAM


def greedy(model, prompt, count):
    """Eager's tokens, with no cache that could be wrong."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def assert_follows(program, model, limit=1e-4, cuts=(0, 13, 15, *range(18, 24))):
    """The logits of a prefill, of short chunks and of single steps."""
    ids = torch.randint(model.config.vocab_size, (1, cuts[-1]), generator=torch.Generator().manual_seed(1))
    expected = model(ids, use_cache=False).logits
    chunk = Decoder(program).chunk
    for start, stop in itertools.pairwise(cuts if chunk > 1 else range(cuts[-1] + 1)):
        logits = program(ids[:, start:stop], torch.arange(start, stop))
        assert relative_error(logits, expected[:, stop - 1]) < limit
    assert not program.stats.cpu_ops


@pytest.fixture(scope="session")
def llama_cpp():
    """Runs one of its programs, and gives what that prints."""
    programs = Path(__file__).parents[1] / ".venv/llama.cpp/bin"
    if not programs.is_dir():
        did_not_run("llama.cpp is missing, and scripts/llama-cpp gets it.")

    def run(name, *args):
        return subprocess.run([programs / name, *args], capture_output=True, check=True).stdout

    return run


@pytest.fixture(scope="session")
def small(export):
    """`random_model`, for a test that goes on to `etwgpu.export`."""
    return random_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A model, and its file with a context of 64, which takes a prompt in pieces of 24."""
    model = random_model("llama", tie_word_embeddings=True)
    return model, exported(saved(model, tmp_path_factory.mktemp("llama"))).read_bytes()


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """The folder of a model with a tokenizer, and a function that gives eager's answer to a text."""
    tokenizer = letters()
    model = random_model("llama", num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=64)
    path = saved(model, tmp_path_factory.mktemp("model"))

    def answer(text, count):
        ids = torch.tensor([tokenizer.encode(text)])
        return tokenizer.decode(model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :])

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ETWGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield path, answer
