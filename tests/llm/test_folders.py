"""Folders to ship, and the cache of exports."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers

import etwgpu
from etwgpu import cli
from etwgpu.llm.tokenizer import Tokenizer
from tests.language_models import TEMPLATE, letters, random_model, saved

WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "executorch", "gguf", "safetensors"]))
import etwgpu
for source, options in (sys.argv[1], {}), (sys.argv[2], {"context": 60}):
    print("".join(etwgpu.LanguageModel(source, **options).generate("Hello", max_tokens=5)))
"""


def test_a_saved_folder_and_the_cache_need_no_torch_or_transformers(chatty, tmp_path):
    with etwgpu.LanguageModel(chatty[0], context=60) as model:
        model.save(tmp_path / "saved")
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "saved", chatty[0]]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.splitlines() == [chatty[1]("<u>Hello<a>", 5)] * 2


def test_the_command_exports_with_the_end_tokens_of_the_generation_config(chatty, tmp_path, capsys):
    source = shutil.copytree(chatty[0], tmp_path / "source")
    answer = chatty[1]("<u>Hello<a>", 5)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": letters().encode(answer[3])}))
    assert cli.main(["export", str(source), "-o", str(tmp_path / "out"), "--context", "60"]) == 0
    assert "Wrote" in capsys.readouterr().out
    # The program alone knows them too.
    (tmp_path / "out/generation_config.json").unlink()
    assert cli.main(["generate", str(tmp_path / "out"), "Hello", "--max-tokens", "5"]) == 0
    assert capsys.readouterr().out == answer.partition(answer[3])[0] + "\n"
    assert cli.main(["export", str(source), "-o", str(source)]) == 2
    assert "choose another folder" in capsys.readouterr().err


def test_a_changed_folder_is_exported_again_and_the_cache_is_listed_and_cleared(
    chatty, tmp_path, monkeypatch, capsys
):
    def listed():
        assert cli.main(["cache", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path / "cache"))
    source = shutil.copytree(chatty[0], tmp_path / "source")
    for template in ("{{ messages[0].content }}", "{{ messages[0].content }}!"):
        (source / "chat_template.jinja").write_text(template)
        with etwgpu.LanguageModel(source, context=60) as model:
            asked = template.replace("{{ messages[0].content }}", "Hi")
            assert "".join(model.generate("Hi", max_tokens=4)) == chatty[1](asked, 4)
    (entry,) = listed()
    assert entry["source"] == str(source) and entry["bytes"] > model.path.stat().st_size
    assert cli.main(["cache"]) == 0 and str(source) in capsys.readouterr().out
    assert cli.main(["cache", "clear", "other/model"]) == 2 and listed() == [entry]
    assert cli.main(["cache", "clear", str(source)]) == 0 and "Removed" in capsys.readouterr().out
    assert listed() == [] and not model.path.exists()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_chat_template_runs_in_a_sandbox(template, message, tmp_path):
    tokenizer = letters()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(etwgpu.InputError, match=message):
        Tokenizer(str(tmp_path)).render([{"role": "user", "content": "Hi"}])


def test_piped_text_and_arguments_are_utf8_under_an_ascii_locale(tmp_path):
    vocabulary = {letter: n for n, letter in enumerate("Oùça? éñßλж漢<>u")}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    model = random_model("llama", num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=64)
    folder = tmp_path / "modèle"
    with etwgpu.LanguageModel(saved(model, tmp_path / "source", tokenizer), context=60) as loaded:
        loaded.save(folder)
        expected = "".join(loaded.generate("Où ça?", max_tokens=8))
    assert not expected.isascii()
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "etwgpu", "generate", "--max-tokens", "8", folder]
    for arguments, piped in (["Où ça?"], ""), ([], "\ufeffOù ça?\r\n"):
        done = subprocess.run(
            [*command, *arguments], input=piped.encode(), env=ascii_only, capture_output=True
        )
        assert done.stdout.decode() == expected + "\n", done.stderr
    done = subprocess.run(command, input="Où ça?\rça\r".encode(), env=ascii_only, capture_output=True)
    first, _ = done.stdout.decode().splitlines()
    assert first == expected
