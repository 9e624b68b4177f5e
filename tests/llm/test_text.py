"""`LanguageModel` and `etwgpu generate`, on a model in a local folder."""

import io
import json

import pytest
import tokenizers
import torch
import transformers

import etwgpu
from etwgpu import cli

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Only printable letters, so that the text of an answer gives its tokens back.
    letters = [c for c in alphabet if c.isascii()]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    model, path = (
        small("llama", num_hidden_layers=1, vocab_size=len(letters)),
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


def test_the_command_exports_once_and_keeps_stdout_for_the_text(folder, capsys):
    for first in (True, False):
        assert cli.main(["generate", str(folder[0]), "Hello", "--max-tokens", "9", "--context", "60"]) == 0
        out, err = capsys.readouterr()
        assert (
            out == folder[1]("<u>Hello<a>", 9) + "\n" and "tokens/s" in err and ("Exporting" in err) == first
        )


def test_a_chat_keeps_the_cache_between_turns_and_starts_anew_when_it_is_full(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\nMore\n{'x' * 50}\nHi\n"))
    assert cli.main(["generate", str(folder[0]), "--max-tokens", "5", "--context", "60"]) == 0
    (out, err), first = capsys.readouterr(), folder[1]("<u>Hi<a>", 5)
    assert out.splitlines() == [first, folder[1](f"<u>Hi<a>{first}<u>More<a>", 5), first]
    assert "Read 11 tokens" in err and "context holds 60" in err


def test_a_pte_finds_its_tokenizer_or_asks_for_it(folder, tmp_path, capsys):
    with etwgpu.LanguageModel(folder[0], context=60) as model:
        assert "".join(model.generate("Hello", raw=True, max_tokens=4)) == folder[1]("Hello", 4)
        (alone := tmp_path / "m.pte").write_bytes(model.path.read_bytes())
    assert cli.main(["generate", str(alone), "Hi"]) == 2 and "no tokenizer files" in capsys.readouterr().err
    assert cli.main(["generate", str(alone), "Hi", "--tokenizer", str(folder[0]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == folder[1]("<u>Hi<a>", 53)
    assert (
        cli.main(["generate", str(tmp_path), "Hi"]) == 2 and "Cannot load a model" in capsys.readouterr().err
    )
