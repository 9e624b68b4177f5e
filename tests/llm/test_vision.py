"""Small random vision-language models, against transformers' own generation."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import etwgpu
from tests.language_models import exported
from tests.media import VISION_FAMILIES, picture, small_vision_model

QUICK = "idefics3"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family: eager's model, its processor, and ours."""
    made = {}

    def get(family):
        if family not in made:
            eager, processor, folder = small_vision_model(family, tmp_path_factory.mktemp(family))
            made[family] = eager, processor, etwgpu.LanguageModel(exported(folder, context=160))
        return made[family]

    yield get
    for *_, model in made.values():
        model.close()


def message(*parts):
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts
    ]
    return [{"role": "user", "content": content}]


def reference(eager, processor, messages):
    """Four tokens, and their log probabilities."""
    given = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    result = eager.generate(**given, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    best = torch.cat(result.logits).log_softmax(1).max(1)
    return best.indices.tolist(), best.values.tolist()


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == QUICK else pytest.mark.slow) for name in VISION_FAMILIES],
)
def test_images_give_transformers_tokens_and_the_cache_tells_them_apart(family, models):
    eager, processor, model = models(family)
    wide, other, tall = picture(56, 30), picture(56, 30, seed=1), picture(25, 60, seed=2)
    prompts = [
        message(wide, "What?"),
        message(other, "What?"),
        message(wide, "Why?"),
        message("Some-text-that-nearly-fills", tall, wide, "!"),
        message("No-image"),
    ]
    answers = [model.generate(prompt, max_tokens=4, logprobs=0) for prompt in prompts]
    for answer in answers:
        answer.start()
    wanted = [reference(eager, processor, prompt) for prompt in prompts]
    for answer, (tokens, logprobs) in zip(answers, wanted):
        list(answer)
        assert [token.id for token in answer.tokens] == tokens
        assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=1e-4)
    assert wanted[0][1] != pytest.approx(wanted[1][1], abs=1e-3)
    assert answers[2].speed.prompt_tokens < 6 < answers[1].speed.prompt_tokens


def test_an_image_may_be_a_path_or_an_array_and_a_saved_folder_needs_no_torch(models, tmp_path):
    _, _, model = models(QUICK)
    image = picture(40, 40)
    image.save(path := tmp_path / "image.png")
    (text,) = {
        "".join(model.generate("What?", images=given, max_tokens=6)) for given in ([path], np.asarray(image))
    }
    model.save(tmp_path / "saved")
    script = (
        "import sys; sys.modules.update(torch=None, torchvision=None); from etwgpu.cli import main; main()"
    )
    arguments = ["generate", tmp_path / "saved", "What?", "--image", path, "--max-tokens", "6"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.stdout == text + "\n", done.stderr


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ("What?", ["nowhere.png"], "Cannot read nowhere.png"),
        ("What?", [picture(9, 9), b"text"], "Image 2 is no image"),
        ("What is <image>?", [picture(9, 9)], "processor refuses"),
        ("What?", [picture(99, 99)] * 9, "but the context holds 160"),
    ],
)
def test_a_bad_image_is_named(prompt, images, message, models):
    with pytest.raises(etwgpu.InputError, match=message):
        models(QUICK)[2].generate(prompt, images=images)


def test_a_text_model_refuses_an_image(chatty):
    with etwgpu.LanguageModel(chatty[0]) as model:
        with pytest.raises(etwgpu.InputError, match="takes only text, but got cat.jpg"):
            model.generate("What?", images=["cat.jpg"])
        with pytest.raises(etwgpu.InputError, match="takes only text, but got an image"):
            model.generate(message(picture(9, 9)))
