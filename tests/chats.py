"""Writes a language model's site, and talks to it."""

import etwgpu
from etwgpu.llm.browser.chat import chat_of
from etwgpu.web import site

PATIENCE = {"timeout": 120_000}
LOAD = "async () => { window.chat = await (await import('./etwgpu-chat.js')).loadChat('.'); }"
GENERATE = """async ([prompt, options]) => {
    const reply = chat.generate(prompt, options), pieces = [];
    for await (const piece of reply) pieces.push(piece);
    return { ...reply, pieces };
}"""


def write(source, folder):
    with etwgpu.LanguageModel(source, max_sequences=1, cache_bytes=0) as model:
        site.write_chat(model.path, folder, *chat_of(model), targets=["software", "portable"])


def opened(page, url):
    page.goto(f"{url}style.css")
    page.evaluate(LOAD)
    return lambda prompt, **options: page.evaluate(GENERATE, [prompt, options])


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def send(page, text):
    page.fill("textarea", text)
    page.click("#send", **PATIENCE)
