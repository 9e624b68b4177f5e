"""Tokens per second beside llama.cpp's Vulkan backend, from the same GGUF file in Q4_0."""

import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import common, drivers, llama_cpp
from benchmarks.files import File, prepare

TEXT = "the rain in the hills fell on stone and on the water until noon"
# llama.cpp rounds the inputs of its products to 8 bits.
TOLERANCE = 0.05


class Model(NamedTuple):
    title: str
    positions: list[int]
    prefill: int
    # Each has a prompt of as many tokens as it decodes.
    sequences: int = 0


MODELS = {
    "1b": Model("Llama 3.2 1B", [512, 8000], 512, 32),
    "8b": Model("Llama 3.1 8B", [512], 512),
    "experts": Model("Qwen3-30B-A3B, 12 layers", [512], 512),
}
SMALL = Model("", [16], 16, 3)


def files(name: str, small: bool) -> tuple[File, File]:
    return File(name, "gguf", "q4_0", small, "random_models"), File(
        name, "pte", "f16", small, "random_models"
    )


def ours(
    path: Path, driver: str, model: Model, steps: int, repeats: int, check: tuple[np.ndarray, np.ndarray]
) -> dict[str, float]:
    """As `llama_cpp.rates`, with the error against its logits and our limit by the GPU's bandwidth."""
    import etwgpu
    from etwgpu import profiler
    from etwgpu.llm.decoder import Decoder, Sampling
    from etwgpu.llm.engine.sequence import Sequence

    drivers.use(driver)
    ids, expected = check
    found = {}
    with etwgpu.load(path, lazy=True) as program:
        decoder = Decoder(program, 32, 1 << 30)
        engine = decoder.engine
        random = np.random.default_rng(0)
        prompt = random.integers(engine.vocabulary, size=max(model.positions)).tolist()

        def error() -> float:
            """Of the highest logits, where the last token is decoded after a prefill of the others."""
            list(decoder.generate(ids[:-1], Sampling(), 1))
            (token,) = engine.stream(Sequence(ids.tolist(), Sampling(logprobs=20), 1))
            tokens, logprobs = zip(*token.likeliest)
            logits = np.array(logprobs) + np.logaddexp.reduce(expected)
            return common.verified(logits, expected[list(tokens)], TOLERANCE)

        def batch() -> float:
            """While all decode. The first begin while the prompts of the others are read."""
            prompts = random.integers(engine.vocabulary, size=(model.sequences, steps)).tolist()
            sequences = [Sequence(prompt, max_tokens=steps + model.sequences + 2) for prompt in prompts]
            for sequence in sequences:
                engine.submit(sequence)
            engine.run_until(lambda: sequences[-1].speed.tokens > 1)
            began, before = time.perf_counter(), sum(sequence.speed.tokens for sequence in sequences)
            engine.run_until(lambda: sequences[0].is_over)
            seconds, after = time.perf_counter() - began, sum(sequence.speed.tokens for sequence in sequences)
            engine.run_until(lambda: engine.is_idle)
            return (after - before) / seconds

        def prefill() -> float:
            decoder.forget()
            list(decoder.generate(prompt[: model.prefill], Sampling(), 1))
            return model.prefill / decoder.speed.prompt_seconds

        def decode(position: int) -> float:
            moments = [
                time.perf_counter() for _ in decoder.generate(prompt[:position], Sampling(), steps + 1)
            ]
            return steps / (moments[-1] - moments[0])

        found["error"] = error()
        # The GPU lowered its clocks while the shaders compiled.
        prefill()
        common.warm_up(prefill, 500 * repeats)
        found["prefill"] = max(prefill() for _ in range(2 * repeats))
        for position in model.positions:
            found[f"decode {position}"] = max(decode(position) for _ in range(repeats))
        if model.sequences:
            found[f"{model.sequences} sequences"] = max(batch() for _ in range(repeats))
        found["bandwidth"] = profiler.ceilings(program.device).bytes_per_second
    return found


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    drivers.add_option(options)
    common.add_cache_options(options)
    args = options.parse_args()
    ready = all(prepare(kind, args.jobs) for kind in zip(*(files(name, args.small) for name in args.models)))
    if args.prepare or not ready:
        sys.exit(not ready)
    from benchmarks.random_models import bytes_of_a_step

    steps, repeats = (4, 1) if args.small else (128, 4)
    installed = drivers.installed(args.drivers)
    rows = []
    for name in args.models:
        model = SMALL if args.small else MODELS[name]
        source, program = (file.path for file in files(name, args.small))
        check = llama_cpp.logits(source, TEXT)
        peer = llama_cpp.rates(source, model.prefill, model.positions, steps, repeats)
        if count := model.sequences:
            peer[f"{count} sequences"] = llama_cpp.batch_rate(source, count, steps, steps, repeats)
        own = [common.in_new_process(ours, program, each, model, steps, repeats, check) for each in installed]
        common.note(f"{name}: llama.cpp {peer}, ours {own}")
        for test, rate in peer.items():
            cells = [f"{each[test]:,.0f} ({each[test] / rate:.2f}x)" for each in own]
            share = math.nan
            if test.startswith("decode"):
                nbytes = bytes_of_a_step(name, args.small, int(test.split()[1]))
                share = max(each[test] * nbytes / each["bandwidth"] for each in own)
            error = max(each["error"] for each in own)
            title = f"{MODELS[name].title}, {test}"
            rows.append([title, f"{rate:,.0f}", *cells, common.figure(share, "{:.0%}"), f"{error:.0e}"])
    columns = [f"Ours, {driver}" for driver in installed]
    common.report(["Tokens/s", "llama.cpp", *columns, "Of the bandwidth limit", "Error"], rows, args.json)


if __name__ == "__main__":
    main()
