"""Pretrained encoder-decoders and vision-language models through the command, against transformers."""

import json
import shutil
import subprocess

import pytest
import transformers
from PIL import Image

from etwgpu import cli
from etwgpu.llm.media.audio import read_audio
from tests.drivers import did_not_run
from tests.media import RATE, photographs

pytestmark = pytest.mark.slow
STORY = (
    "The ferry left the harbour at seven, as it had on every weekday for thirty years. Fog lay on the water, "
    "and the few passengers stayed inside with their coffee. Halfway across, the engine coughed twice and "
    "stopped. The captain went below with a lamp, and came back with oil on his hands. He said that they "
    "would have to wait for the tide. A girl took out a violin and began to play. An old man told her that "
    "he had heard the same song in the year of the great storm. By noon the fog had lifted, and a fishing "
    "boat came to pull them home. Nobody was angry, and some of them still meet for dinner every spring."
)


@pytest.fixture
def generate(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path / "cache"))

    def generate(*arguments):
        capsys.readouterr()
        assert cli.main(["generate", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return generate


def test_whisper_transcribes_short_and_long_speech_and_knows_its_language(generate, tmp_path):
    if not shutil.which("espeak-ng"):
        did_not_run("espeak-ng is missing, and scripts/setup gets it.")
    name = "openai/whisper-tiny"
    eager = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    german = "Guten Morgen. Ich möchte heute mit dem Zug nach Berlin fahren, und das Wetter ist sehr schön."
    for language, words, word in (
        ("en", STORY[:81], "years"),
        ("de", german, "Morgen"),
        ("en", STORY, "year"),
    ):
        subprocess.run(
            ["espeak-ng", "-v", language, "-s", "150", "-w", tmp_path / "talk.wav", words], check=True
        )
        samples = read_audio(tmp_path / "talk.wav", RATE)
        long = {"truncation": False, "padding": "longest"} if words == STORY else {}
        assert (len(samples) > 30 * RATE) == bool(long)
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **long)
        tokens = eager.generate(**features, return_timestamps=bool(long))
        result = generate(name, "--audio", tmp_path / "talk.wav")
        assert result["text"] == processor.decode(tokens[0], skip_special_tokens=True)
        assert result["language"] == language and word in result["text"]


def test_flan_t5_answers(generate):
    name = "google/flan-t5-small"
    eager = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in ("translate English to German: The house is wonderful.", f"summarize: {STORY}"):
        tokens = eager.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)
        wanted = tokenizer.decode(tokens[0], skip_special_tokens=True)
        assert generate(name, prompt, "--max-tokens", 30)["text"] == wanted


def test_smolvlm_describes_a_photograph(generate, tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # A strip has five tiles, where a square has seventeen.
    image = Image.open(photographs()[1]).crop((0, 130, 640, 290))
    image.save(tmp_path / "flower.png")
    eager = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this picture."}]
    given = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = eager.generate(**given, max_new_tokens=20)[0, given.input_ids.shape[1] :]
    result = generate(name, "Describe this picture.", "--image", tmp_path / "flower.png", "--max-tokens", 20)
    assert result["text"] == processor.decode(tokens, skip_special_tokens=True)
    assert "flower" in result["text"]
