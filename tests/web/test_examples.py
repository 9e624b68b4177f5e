"""The example pages, used as a person would. With ETWGPU_SCREENSHOTS, a folder gets a picture of each."""

import os
from pathlib import Path

import pytest
import timm
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import etwgpu
from examples.web.build import build
from tests.browser import served

pytestmark = pytest.mark.usefixtures("export")
PATIENCE = {"timeout": 900_000}


def photograph(page, name):
    if folder := os.environ.get("ETWGPU_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def clock(path):
    image = Image.new("RGB", (480, 400), "#d8cdb8")
    draw, middle = ImageDraw.Draw(image), complex(240, 200)
    draw.circle((240, 200), 170, "white", "#222", 12)
    for hour in range(1, 13):
        at = middle - 130j * 1j ** (hour / 3)
        draw.text((at.real, at.imag), str(hour), "black", anchor="mm", font_size=34)
    for end, width in (((180, 160), 10), ((335, 140), 6)):
        draw.line([(240, 200), end], "black", width)
    image.save(path)
    return image


@pytest.mark.slow
def test_an_image_gets_eagers_label(page, tmp_path):
    build("classify", tmp_path)
    image, model = (
        clock(tmp_path / "clock.png"),
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
    )
    best = model(
        timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    ).argmax()
    label = timm.data.ImageNetInfo().index_to_description(int(best))
    with served(tmp_path) as url:
        page.goto(url)
        page.set_input_files("input", tmp_path / "clock.png")
        expect(page.locator("#answers td").first).to_have_text(label.partition(",")[0], **PATIENCE)
        photograph(page, "classify")
        page.set_input_files("input", tmp_path / "labels.json")
        expect(page.locator("#error")).to_contain_text("labels.json is not an image")


def send(page, text):
    page.fill("input", text)
    page.click("#send", **PATIENCE)
    expect(page.locator("#error:visible, .user").first).to_be_visible()
    expect(page.locator("#anew")).to_be_enabled(**PATIENCE)


def test_a_chat_shows_text_as_text_and_says_when_it_is_full(chatty, page, tmp_path):
    build("chat", tmp_path, str(chatty[0]))
    with served(tmp_path) as url:
        page.goto(url)
        send(page, "<b>Hi</b>")
        expect(page.locator("#error")).to_have_text("")
        assert page.inner_text(".user") == "<b>Hi</b>" and page.locator("#log b").count() == 0
        with etwgpu.LanguageModel(chatty[0], quantize="int8-weights") as model:
            assert page.inner_text(".assistant") == "".join(model.generate("<b>Hi</b>")) != ""
        photograph(page, "small chat")
        send(page, "More")
        assert "the model holds 64" in page.inner_text("#error")


@pytest.mark.slow
def test_smollm2_answers(page, tmp_path):
    build("chat", tmp_path)
    with served(tmp_path) as url:
        page.goto(url)
        send(page, "What is the capital of France?")
        assert "Paris" in page.inner_text(".assistant")
        photograph(page, "chat")
