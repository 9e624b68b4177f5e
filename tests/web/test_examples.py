"""The example pages, used as a person would. With ETWGPU_SCREENSHOTS, a folder gets a picture of each."""

import inspect
import json
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import etwgpu
from etwgpu.web import site
from examples.web.build import build
from tests.browser import HOLD_RESULTS, served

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


def test_a_new_picture_clears_the_old_labels_and_shows_that_it_is_at_work(page, export, tmp_path):
    def brightest(pixels):
        shares, classes = pixels[..., :3].float().mean((0, 1)).softmax(0).topk(2)
        return {"shares": shares, "classes": classes}

    shutil.copytree(Path(inspect.getfile(build)).with_name("classify"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "labels.json").write_text(
        json.dumps({"labels": ["red", "green", "blue"], "side": 8, "crop": 1})
    )
    site.write(
        export(brightest, torch.zeros(8, 8, 4, dtype=torch.uint8)).buffer, tmp_path, targets=["portable"]
    )
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 30), colour).save(tmp_path / f"{colour}.png")
    with served(tmp_path) as url:
        page.goto(url)
        page.set_input_files("input", tmp_path / "red.png")
        expect(page.locator("#answers td").first).to_have_text("red")
        page.evaluate(HOLD_RESULTS)
        page.set_input_files("input", tmp_path / "blue.png")
        expect(page.locator("#time")).to_contain_text("Looking at it")
        assert page.locator("#answers td").count() == 0
        page.evaluate("allow(Infinity)")
        expect(page.locator("#answers td").first).to_have_text("blue")


@pytest.mark.slow
def test_the_chat_example_answers(chatty, page, tmp_path):
    build("chat", tmp_path, str(chatty[0]))
    with served(tmp_path) as url, etwgpu.LanguageModel(chatty[0], quantize="int8-weights") as model:
        page.goto(url)
        page.fill("textarea", "Hi")
        page.click("#send", **PATIENCE)
        expect(page.locator(".assistant")).to_have_text("".join(model.generate("Hi")), **PATIENCE)
