"""A language model's site: its JavaScript API, and its page as a person uses it."""

import pytest
from playwright.sync_api import Error, expect

import etwgpu
from etwgpu import cli
from tests.browser import HOLD_RESULTS, served
from tests.chats import PATIENCE, opened, send, turns, write
from tests.language_models import letters, random_model, saved
from tests.llm.test_families import FAMILIES


@pytest.fixture(scope="module")
def url(chatty, tmp_path_factory):
    write(chatty[0], folder := tmp_path_factory.mktemp("chat"))
    with served(folder) as url:
        yield url


def test_replies_are_eagers_reuse_the_cache_and_follow_their_options(page, url, chatty):
    generate = opened(page, url)
    first = generate("Hello", maxTokens=9)
    assert first["text"] == "".join(first["pieces"]) == chatty[1]("<u>Hello<a>", 9)
    assert (first["finish"], first["tokens"], first["cachedTokens"]) == ("length", 9, 0)
    second = generate(turns("Hello", first["text"], "More"), maxTokens=5)
    assert second["text"] == chatty[1](f"<u>Hello<a>{first['text']}<u>More<a>", 5)
    assert second["cachedTokens"] == first["promptTokens"] + 8
    whole = generate("Help")
    assert whole["finish"] == "context" and whole["text"] == chatty[1](
        "<u>Help<a>", 65 - whole["promptTokens"]
    )

    def sampled(**options):
        return generate("Hello", **{"temperature": 50, "maxTokens": 9} | options)["text"]

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2) != first["text"]
    assert sampled(topK=1) == sampled(topK=0, topP=1e-6) == sampled(minP=1) == first["text"]
    for prompt, options, message in [("a", {"topP": 0}, "topP must be"), ([1], {}, "must be a string")]:
        with pytest.raises(Error, match=message):
            generate(prompt, **options)


def test_the_page_keeps_a_long_message_and_never_cuts_a_reply_off_unasked(page, url, chatty):
    page.set_viewport_size({"width": 340, "height": 400})
    page.goto(url)
    send(page, long := "a" * 100)
    expect(page.locator("#error")).to_contain_text("but the model holds 64. Shorten it.")
    assert page.input_value("textarea") == long and page.locator("#log p").count() == 0

    page.fill("textarea", "<b>Hi</b>")
    one_line = page.locator("#form").bounding_box()["height"]
    for _ in range(9):
        page.press("textarea", "Shift+Enter")
    page.type("textarea", "x")
    assert page.locator("#form").bounding_box()["height"] > one_line
    page.evaluate(HOLD_RESULTS)
    page.dblclick("#send")
    page.fill("textarea", "Next")
    page.press("textarea", "Enter")
    to_end = "(log) => log.scrollHeight - log.scrollTop - log.clientHeight"
    assert page.eval_on_selector("#log", to_end) < 2 < page.eval_on_selector("#log", "(log) => log.scrollTop")
    page.eval_on_selector("#log", "(log) => { log.scrollTop = 0; }")
    page.evaluate("allow(Infinity)")
    expect(page.locator(".notice")).to_contain_text("context is full", **PATIENCE)
    assert page.eval_on_selector("#log", "(log) => log.scrollTop") == 0
    prompt = "<u><b>Hi</b>x<a>"
    assert page.text_content(".assistant") == chatty[1](prompt, 65 - len(prompt))
    assert page.locator(".user").count() == 1 and page.locator("#log b").count() == 0
    assert page.input_value("textarea") == "Next" and "tokens/s" in page.inner_text("#time")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.click("#send")
    expect(page.locator("#error")).to_contain_text("or start a new chat")
    page.click("#anew")
    page.click("#more")
    page.fill("[name=maxTokens]", "3")
    page.click("#send")
    expect(page.locator(".notice")).to_contain_text("most tokens", **PATIENCE)
    assert page.text_content(".assistant") == chatty[1]("<u>Next<a>", 3)


def test_stop_ends_a_reply_and_the_chat_goes_on_from_it(page, url, chatty):
    page.goto(url)
    expect(page.locator("#send")).to_be_enabled(**PATIENCE)
    page.evaluate(HOLD_RESULTS)
    send(page, "Hello")
    page.evaluate("allow(2)")
    expect(page.locator(".assistant")).to_have_text(chatty[1]("<u>Hello<a>", 2), **PATIENCE)
    page.click("#stop")
    page.evaluate("allow(Infinity)")
    expect(page.locator(".notice")).to_have_text("Stopped.")
    prompt = f"<u>Hello<a>{page.text_content('.assistant')}<u>More<a>"
    assert len(page.text_content(".assistant")) <= 3
    send(page, "More")
    expect(page.locator(".notice").last).to_contain_text("context is full", **PATIENCE)
    assert page.locator(".assistant").last.text_content() == chatty[1](prompt, 65 - len(prompt))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "phi3"])
def test_a_recurrent_state_and_a_second_form_for_long_sequences(family, page, tmp_path, export):
    model = random_model(family, **FAMILIES[family], vocab_size=len(letters()))
    source = saved(model, tmp_path / "source")
    write(source, tmp_path / "site")
    with served(tmp_path / "site") as url, etwgpu.LanguageModel(source) as python:
        generate, contents = opened(page, url), []
        for content, count in (("Hello", 20), ("More", 6)):
            reply = generate(turns(*contents, content), maxTokens=count)
            assert reply["text"] == "".join(python.generate(turns(*contents, content), max_tokens=count))
            contents += [content, reply["text"]]
        assert reply["cachedTokens"] > 0
        assert generate("Help", maxTokens=4)["text"] == "".join(python.generate("Help", max_tokens=4))


@pytest.mark.slow
def test_smollm2_from_the_two_commands_gives_pythons_replies(page, tmp_path, export):
    assert cli.main(["export", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", str(tmp_path / "m")]) == 0
    assert cli.main(["web", str(tmp_path / "m"), "-o", str(tmp_path / "site")]) == 0
    with served(tmp_path / "site") as url, etwgpu.LanguageModel(tmp_path / "m") as python:
        page.goto(url)
        contents = []
        for content in ("What is the capital of France?", "Say thank you in French, with accents."):
            page.fill("textarea", content)
            page.click("#send", timeout=900_000)
            expect(page.locator("#send")).to_be_enabled(timeout=900_000)
            reply = page.locator(".assistant").last.text_content()
            assert reply == "".join(python.generate(turns(*contents, content)))
            contents += [content, reply]
        assert "Paris" in contents[1]


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert cli.main(["web", str(tmp_path), "-o", str(tmp_path / "site")]) == 2
    assert "has no model.pte" in capsys.readouterr().err
