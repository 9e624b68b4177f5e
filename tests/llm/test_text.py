"""`LanguageModel` and `etwgpu generate`, on a model in a local folder."""

import io
import json

import pytest
import transformers

import etwgpu
from etwgpu import cli


def test_the_command_exports_once_and_keeps_stdout_for_the_text(chatty, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    for first in (True, False):
        assert cli.main(["generate", str(chatty[0]), "Hello", "--max-tokens", "9", "--context", "60"]) == 0
        out, err = capsys.readouterr()
        assert (
            out == chatty[1]("<u>Hello<a>", 9) + "\n" and "tokens/s" in err and ("Exporting" in err) == first
        )


def test_a_chat_keeps_the_cache_between_turns_and_starts_anew_when_it_is_full(chatty, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\nMore\n{'x' * 50}\nHi\n"))
    assert cli.main(["generate", str(chatty[0]), "--max-tokens", "5", "--context", "60"]) == 0
    (out, err), first = capsys.readouterr(), chatty[1]("<u>Hi<a>", 5)
    assert out.splitlines() == [first, chatty[1](f"<u>Hi<a>{first}<u>More<a>", 5), first]
    assert "Read 11 tokens" in err and "context holds 60" in err


def test_several_prompts_at_once_are_refused(chatty):
    conversation = [{"role": "user", "content": "Hi"}]
    with etwgpu.LanguageModel(chatty[0], context=60) as model:
        for prompts in ([conversation], [conversation, conversation], ["Hi", "Hello"]):
            with pytest.raises(etwgpu.InputError, match="one conversation at a time"):
                model.generate(prompts)
        for prompt in (conversation[0], None, []):
            with pytest.raises(etwgpu.InputError, match="The prompt is"):
                model.generate(prompt)
        assert "".join(model.generate(conversation, max_tokens=3)) == chatty[1]("<u>Hi<a>", 3)


@pytest.mark.parametrize(
    ("family", "message"),
    [("vit", "no causal language model"), ("detr", "no causal language model")],
)
def test_a_model_that_would_give_wrong_tokens_is_refused_by_its_config_alone(family, message, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(etwgpu.ExportError, match=f"{family} .*{message}"):
        etwgpu.LanguageModel(tmp_path)


def test_a_pte_finds_its_tokenizer_or_asks_for_it(chatty, tmp_path, capsys):
    with etwgpu.LanguageModel(chatty[0], context=60) as model:
        assert "".join(model.generate("Hello", raw=True, max_tokens=4)) == chatty[1]("Hello", 4)
        (alone := tmp_path / "m.pte").write_bytes(model.path.read_bytes())
    assert cli.main(["generate", str(alone), "Hi"]) == 2 and "no tokenizer files" in capsys.readouterr().err
    assert cli.main(["generate", str(alone), "Hi", "--tokenizer", str(chatty[0]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == chatty[1]("<u>Hi<a>", 53)
    assert (
        cli.main(["generate", str(tmp_path), "Hi"]) == 2 and "Cannot load a model" in capsys.readouterr().err
    )
