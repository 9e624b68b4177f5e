"""T5, BART and Whisper, small and random, against transformers' own generation."""

import numpy as np
import pytest
import torch
import transformers

import etwgpu
from tests.language_models import exported, letters, random_weights, saved
from tests.media import RATE, noise, small_whisper

SMALL = {"vocab_size": 94, "d_model": 32, "eos_token_id": 93, "pad_token_id": 1, "decoder_start_token_id": 2}
CONFIGS = {
    "t5": {"d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    "bart": {
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "forced_eos_token_id": None,
    },
}


def small_text_model(family):
    """Eager's model, its tokenizer, its answer to a text, and the most tokens that one has."""
    config = transformers.AutoConfig.for_model(family, **SMALL | CONFIGS[family])
    eager = random_weights(transformers.AutoModelForSeq2SeqLM.from_config(config))
    eager.generation_config.forced_bos_token_id = 5 if family == "bart" else None
    tokenizer = letters()
    tokenizer.chat_template = None

    def answer(text):
        tokens = eager.generate(torch.tensor([tokenizer.encode(text)]), max_length=12, do_sample=False)[0]
        return tokenizer.decode([token for token in tokens[2 if family == "bart" else 1 :] if token != 93])

    return eager, tokenizer, answer, 10 if family == "bart" else 11


@pytest.mark.parametrize("family", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_texts_give_transformers_answers_alone_and_together(family, tmp_path):
    eager, tokenizer, answer, most = small_text_model(family)
    texts = ["x", "A-text-of-more-letters-than-a-chunk-has", "A-text-of-fewer", "Z?" * 32, "x"]
    wanted = list(map(answer, texts))
    assert len(set(wanted)) > 2
    with etwgpu.LanguageModel(exported(saved(eager, tmp_path / family, tokenizer)), max_sequences=3) as model:
        assert ["".join(model.generate(text, max_tokens=most)) for text in texts] == wanted
        assert model.generate_batch(texts, max_tokens=most) == wanted
        model.program.reset()
        assert "".join(model.generate(texts[0], max_tokens=most)) == wanted[0]
        with pytest.raises(etwgpu.InputError, match="The prompt has 65 tokens"):
            model.generate("x" * 65)
        with pytest.raises(etwgpu.InputError, match="takes no audio, but got talk.wav"):
            model.generate(audio="talk.wav")


def transformers_segments(eager, processor, samples, **options):
    """Their texts, their starts, and the language."""
    seconds = len(samples) / RATE
    long = {"truncation": False, "padding": "longest"} if seconds > 2 else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **long).input_features
    theirs = {"task": "transcribe"} | {
        name.replace("timest", "return_timest"): x for name, x in options.items()
    }
    (segments,) = eager.generate(features, return_segments=True, **theirs)["segments"]
    first_special = eager.generation_config.eos_token_id
    texts = [
        processor.tokenizer.decode([t for t in s["tokens"].tolist() if t < first_special]) for s in segments
    ]
    starts = [min(float(segment["start"]), seconds) for segment, text in zip(segments, texts) if text]
    detected = processor.tokenizer.decode(eager.detect_language(features, num_segment_frames=200))
    return list(filter(None, texts)), starts, options.get("language", detected.strip("<|>"))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    eager, processor, folder = small_whisper(tmp_path_factory.mktemp("whisper"))
    with etwgpu.LanguageModel(exported(folder, context=None)) as model:
        yield eager, processor, model


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (0.4, {}),
        (2, {"language": "fr", "task": "translate"}),
        (1.5, {"timestamps": True}),
        (7.3, {}),
        (9, {}),
    ],
)
def test_speech_gives_transformers_text_and_times(seconds, options, whisper):
    eager, processor, model = whisper
    texts, starts, language = transformers_segments(eager, processor, noise(seconds), **options)
    transcript = model.generate(audio=noise(seconds), **options)
    assert list(transcript) == texts != []
    assert [segment.start for segment in transcript.segments] == pytest.approx(starts)
    assert transcript.language == language


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "Hello"}, "needs audio"),
        ({"audio": np.zeros(0)}, "The audio has no samples"),
        ({"audio": noise(1), "language": "xx"}, "language is 'xx', but must be one of"),
        ({"audio": noise(1), "stop": "."}, "stop is no option for audio"),
        ({"audio": noise(1), "max_tokens": 0}, "max_tokens is 0"),
    ],
)
def test_a_bad_request_for_speech_is_named(arguments, message, whisper):
    with pytest.raises(etwgpu.InputError, match=message):
        whisper[2].generate(**arguments)
