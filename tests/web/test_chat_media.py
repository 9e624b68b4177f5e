"""Images, speech and encoder-decoders on a chat page, against transformers."""

import base64
import contextlib
import io

import numpy as np
import pytest
import torch
from playwright.sync_api import Error, expect

from tests.browser import served
from tests.chats import PATIENCE, opened, send, write
from tests.language_models import exported, saved
from tests.llm.test_encoder_decoders import small_text_model, transformers_segments
from tests.llm.test_vision import QUICK, message
from tests.media import (
    RATE,
    VISION_FAMILIES,
    encoded_audio,
    noise,
    picture,
    small_vision_model,
    small_whisper,
)

READ = """async (files) => {
    const blobs = files.map((file) => new Blob([Uint8Array.fromBase64(file)]));
    window.pictures = await Promise.all(blobs.map(chat.image));
    return pictures.map(({ tiles }) => tiles.flatMap(({ inputs }) => Array.from(inputs[0].data)));
}"""
ASK = """async ([numbers, content]) => {
    const images = numbers.map((n) => pictures[n]);
    const reply = chat.generate([{ role: "user", content, images }], { maxTokens: 6 });
    for await (const piece of reply);
    return { ...reply };
}"""
TRANSCRIBE = """async ([samples, options]) => {
    const transcript = chat.transcribe(Float32Array.from(samples), options), pieces = [];
    for await (const piece of transcript) pieces.push(piece);
    return { ...transcript, pieces };
}"""


@contextlib.contextmanager
def site_of(source, folder, **options):
    write(exported(source, **options), folder)
    with served(folder) as url:
        yield url


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def upload(page, name, contents):
    expect(page.locator("#attach")).to_be_visible(**PATIENCE)
    with page.expect_file_chooser() as choosing:
        page.click("#attach", **PATIENCE)
    choosing.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": contents})


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name == QUICK else pytest.mark.slow) for name in VISION_FAMILIES],
)
def seeing(request, tmp_path_factory):
    """The site, transformers' processor, and its answer to messages, which may be given other pixels."""
    eager, processor, source = small_vision_model(request.param, tmp_path_factory.mktemp("source"))

    def answer(messages, pixels=()):
        given = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        if pixels:
            given["pixel_values"] = torch.cat(list(map(torch.tensor, pixels))).view_as(given.pixel_values)
        tokens = eager.generate(**given, max_new_tokens=6)[0, -6:]
        return processor.decode(tokens, skip_special_tokens=True)

    with site_of(source, tmp_path_factory.mktemp("site"), context=160) as url:
        yield url, processor, answer


def test_images_give_transformers_pixels_and_text_and_the_cache_tells_them_apart(page, seeing):
    url, processor, answer = seeing
    images = [picture(56, 30), picture(56, 30, seed=1), picture(25, 60, seed=2), picture(301, 77, seed=3)]
    generate = opened(page, url)
    rules = processor.image_processor
    read = page.evaluate(READ, [base64.b64encode(png(x)).decode() for x in images])
    for image, pixels in zip(images, read):
        wanted = rules(images=[[image]], return_tensors="np").pixel_values.ravel()
        levels = np.abs(pixels - wanted) * min(rules.image_std) * 255
        # Each scaling rounds to bytes, and transformers' weights are integers.
        assert levels.max() < 2.5 and levels.mean() < 0.1
    questions = [([0], "What?"), ([0], "Why?"), ([1], "What?"), ([2, 0], "!")]
    replies = [page.evaluate(ASK, question) for question in questions]
    wanted = [
        answer(message(*(images[n] for n in numbers), text), [read[n] for n in numbers])
        for numbers, text in questions
    ]
    assert [reply["text"] for reply in replies] == wanted and wanted[0] != wanted[2]
    assert replies[1]["promptTokens"] - replies[1]["cachedTokens"] == len("y?[a]")
    assert generate("No-image", maxTokens=6)["text"] == answer(message("No-image"))
    with pytest.raises(Error, match="the text must not hold"):
        page.evaluate(ASK, [[0], processor.image_token])


@pytest.mark.slow
def test_the_page_sends_the_images_that_are_left_attached(page, seeing):
    url, _, answer = seeing
    page.goto(url)
    upload(page, "notes.png", b"text")
    expect(page.locator("#error")).to_have_text("notes.png is no image that this browser can read.")
    for count, seed in enumerate((1, 0), 1):
        upload(page, "<b>.png", png(picture(56, 30, seed)))
        expect(page.locator("#attached img")).to_have_count(count)
    page.locator("#attached button").first.click()
    page.click("#more")
    page.fill("[name=maxTokens]", "6")
    send(page, "What?")
    expect(page.locator(".notice")).to_contain_text("most tokens", **PATIENCE)
    assert page.text_content(".assistant") == answer(message(picture(56, 30), "What?"))
    assert (page.locator(".user img").count(), page.locator("#attached img").count()) == (1, 0)


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    eager, processor, source = small_whisper(tmp_path_factory.mktemp("source"))
    with site_of(source, tmp_path_factory.mktemp("site"), context=None) as url:
        yield url, lambda samples, **options: transformers_segments(eager, processor, samples, **options)


def test_speech_gives_transformers_text_and_times(page, hearing):
    url, reference = hearing
    generate = opened(page, url)
    cases = [(0.4, {}), (2, {"language": "fr", "task": "translate"}), (1.5, {"timestamps": True}), (7.3, {})]
    for seconds, options in cases:
        texts, starts, language = reference(noise(seconds), **options)
        transcript = page.evaluate(TRANSCRIBE, [noise(seconds).tolist(), options])
        assert (transcript["pieces"], transcript["language"]) == (texts, language)
        assert [segment["start"] for segment in transcript["segments"]] == pytest.approx(starts)
    for samples, options, error in [
        ([], {}, "has no samples"),
        ([0], {"language": "xx"}, "one of de, en, fr"),
    ]:
        with pytest.raises(Error, match=error):
            page.evaluate(TRANSCRIBE, [samples, options])
    with pytest.raises(Error, match="Call transcribe"):
        generate("Hello")


def test_the_page_transcribes_a_file_of_two_channels(page, hearing):
    url, reference = hearing
    page.goto(url)
    upload(page, "empty.wav", b"")
    expect(page.locator("#error")).to_have_text("empty.wav is no audio that this browser can read.")
    samples = noise(1.5)
    upload(page, "talk.wav", encoded_audio([samples / 2, samples * 1.5], RATE, "wav", "pcm_f32le"))
    expect(page.locator("#time")).to_contain_text("tokens/s", **PATIENCE)
    assert page.text_content(".assistant") == "".join(reference(samples)[0])
    assert not page.is_visible("textarea")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_answers_each_message_alone(family, page, tmp_path):
    eager, tokenizer, answer, most = small_text_model(family)
    with site_of(saved(eager, tmp_path / "source", tokenizer), tmp_path / "site") as url:
        page.goto(url)
        page.click("#more")
        page.fill("[name=maxTokens]", str(most))
        for count, text in enumerate(["x", "A-text-of-more-letters-than-a-chunk-has", "Z?" * 32], 1):
            send(page, text)
            expect(page.locator(".user")).to_have_count(count)
            expect(page.locator("#send")).to_be_enabled(**PATIENCE)
            assert page.locator(".assistant").last.text_content() == answer(text)
