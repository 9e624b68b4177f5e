"""Llama 3.2 1B's shape in int4 decodes in Chromium, beside onnxruntime-web and our Python runtime."""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import etwgpu
from benchmarks import common, llama
from benchmarks.files import File, prepare
from benchmarks.runners import TOLERANCE
from benchmarks.web import ORT_MODULE, install_ort
from etwgpu.llm.browser.chat import chat_of
from etwgpu.llm.decoder import Sampling
from etwgpu.llm.engine.sequence import Sequence
from etwgpu.web import site
from tests import browser

# By how much the log probability of the page's token may lie below that of Python's.
NEAR_TIE = 0.05

OURS = """async ([tokens, steps, repeats]) => {
    const model = await (await import("./etwgpu.js")).load(".", { cache: false });
    const { Decoder, checked } = await import("./etwgpu-chat-decoder.js");
    const decoder = new Decoder(model), options = checked({ maxTokens: steps + 1 }), rates = [];
    let answer;
    while (rates.length < repeats) {
        const reply = { tokens: 0 };
        answer = await Array.fromAsync(decoder.generate({ tokens }, options, reply));
        rates.push(reply.tokensPerSecond);
    }
    return [Math.max(...rates), answer, `${model.adapter}, plan ${model.plan}`];
}"""
# The cache stays on the GPU. Its attention allows graph capture only with outputs that are given,
# and onnxruntime-web cannot replay with those.
PEER = """async ([module, tokens, dims, dataType, steps, repeats]) => {
    const ort = await import(module), count = tokens.length - 1;
    const session = await ort.InferenceSession.create("model.onnx", {
        executionProviders: [{ name: "webgpu", validationMode: "disabled" }],
    });
    const device = await ort.env.webgpu.device, caches = {}, outputs = { logits: null };
    const size = dims.reduce((a, b) => a * b, dataType === "float16" ? 2 : 4);
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    for (const name of session.inputNames.slice(3)) {
        const buffer = device.createBuffer({ size, usage });
        caches[name] = outputs[`new_${name}`] = ort.Tensor.fromGpuBuffer(buffer, { dataType, dims });
    }
    const run = (start, stop) => session.run({
        ids: new ort.Tensor("int32", tokens.slice(start, stop), [1, stop - start]),
        last: new ort.Tensor("int32", [stop - 1], [1]),
        total: new ort.Tensor("int32", [stop], []),
        ...caches,
    }, outputs);
    let result = await run(0, count);
    const rates = [];
    while (rates.length < repeats) {
        const began = performance.now();
        for (let n = 0; n < steps; n++) result = await run(count, count + 1);
        rates.push(steps * 1e3 / (performance.now() - began));
    }
    return [Math.max(...rates), Array.from(result.logits.data)];
}"""


def in_page(chromium: Any, folder: Path, script: str, *arguments: object) -> Any:
    with browser.served(folder) as url, chromium.new_context() as context:
        page = context.new_page()
        page.goto(f"{url}style.css")
        return page.evaluate(script, arguments)


def python_rate(model: etwgpu.LanguageModel, prompt: list[int], steps: int) -> float:
    moments = [time.perf_counter() for _ in model.generate_tokens(prompt, max_tokens=steps + 1)]
    return (len(moments) - 1) / (moments[-1] - moments[0])


def check(model: etwgpu.LanguageModel, prompt: list[int], answer: list[int]) -> None:
    """Each of the page's tokens is Python's choice after the same ones, or nearly."""
    for n, chosen in enumerate(answer):
        (token,) = model.engine.stream(Sequence(prompt + answer[:n], Sampling(logprobs=20), 1))
        if dict(token.likeliest).get(chosen, -np.inf) < token.logprob - NEAR_TIE:
            raise SystemExit(f"The page's token {n} is {chosen}, but Python's is {token.id}.")


def peer_rate(chromium: Any, folder: Path, file: File, steps: int, repeats: int) -> float:
    (ids,), expected = common.load_reference(file.reference.path)
    cache = llama.cache_shape(llama.config(file.small))
    shutil.copy(file.path, folder / "model.onnx")
    given = (ORT_MODULE, ids[0].tolist(), cache, file.precision.replace("f", "float"), steps, repeats)
    rate, logits = in_page(chromium, folder, PEER, *given)
    common.verified(logits, expected[1], TOLERANCE[file.precision])
    return float(rate)


def main() -> None:
    options = common.parser(__doc__)
    common.add_cache_options(options)
    args = options.parse_args()
    source, ours = (
        File("1b", *form, args.small, "random_models") for form in (("gguf", "q4_0"), ("pte", "f16"))
    )
    # A software adapter, which small runs may have, lacks the f16 that the peer would need.
    theirs = File("llama", "onnx", "f32" if args.small else "f16", args.small, "llama")
    ready = prepare([source, theirs, theirs.reference], args.jobs) and prepare([ours], args.jobs)
    if args.prepare or not ready:
        sys.exit(not ready)
    steps, repeats = (4, 1) if args.small else (128, 4)
    prompt = llama.prompt(args.small)[0, :-1].tolist()
    with (
        tempfile.TemporaryDirectory() as name,
        browser.chromium() as chromium,
        etwgpu.LanguageModel(ours.path, max_sequences=1, cache_bytes=0) as model,
    ):
        folder = Path(name)
        install_ort(folder)
        site.write_chat(ours.path, folder, *chat_of(model))
        rate, answer, adapter = in_page(chromium, folder, OURS, prompt, steps, repeats)
        check(model, prompt, answer)
        others = {
            "onnxruntime-web": peer_rate(chromium, folder, theirs, steps, repeats),
            "etwgpu from Python": max(python_rate(model, prompt, steps) for _ in range(repeats)),
        }
    rows = [[f"etwgpu in Chromium, on {adapter}", f"{rate:,.0f}", ""]]
    rows += [[title, f"{other:,.0f}", f"{rate / other:.2f}x"] for title, other in others.items()]
    common.report([f"At position {len(prompt)}", "Tokens/s", "The page over it"], rows, args.json)


if __name__ == "__main__":
    main()
