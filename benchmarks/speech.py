"""Transcribes 30 s of audio with whisper-small's shape, beside transformers in f16 on CUDA."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common, drivers
from benchmarks.files import File, prepare

RATE = 16000
# Weights are random, so the end of the text is suppressed, and this many tokens are made.
TOKENS = 100
# In standard deviations of the logits: how far one of our tokens may lie below the peer's best.
TOLERANCE = 0.05


def write(file: File, path: Path) -> None:
    """A `pte` is exported from the `folder`, which must be there."""
    from etwgpu.llm import layout, sources
    from etwgpu.llm.recipe import Recipe

    if file.kind == "folder":
        _write_folder(file.small, path)
    else:
        source = replace(file, kind="folder").path
        sources.export(Recipe(str(source), precision="f16"), path.parent, lambda line: None)
        path.with_name(layout.PROGRAM).rename(path)


def _write_folder(small: bool, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    width, layers, heads, vocabulary = (64, 1, 2, 2000) if small else (768, 12, 12, 51865)
    end = vocabulary - 1608
    ids = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=vocabulary, d_model=width, init_std=0.04, **halves, **ids)
    model = transformers.WhisperForConditionalGeneration(config).half()
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": end + 2, "<|de|>": end + 3},
        task_to_id={"translate": end + 4, "transcribe": end + 5},
        no_timestamps_token_id=end + 6,
        suppress_tokens=list(range(end, vocabulary)),
        **ids,
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(end)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for part in (model, transformers.WhisperFeatureExtractor(), tokenizer):
        part.save_pretrained(folder)


def audio(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(30 * RATE, np.float32) / 8


def best_ms(transcribe: Callable[[np.ndarray], object], repeats: int) -> float:
    """Each repeat has other audio, so that no cache helps."""
    return min(common.elapsed_ms(lambda x=x: transcribe(x)) for x in map(audio, range(1, repeats + 1)))


def ours(path: Path, driver: str, count: int, repeats: int) -> tuple[float, list[int]]:
    import etwgpu

    drivers.use(driver)
    with etwgpu.LanguageModel(path) as model:

        def transcribe(samples: np.ndarray) -> str:
            return "".join(model.generate(audio=samples, language="en", max_tokens=count))

        tokens = list(map(int, transcribe(audio(0)).split()))
        return best_ms(transcribe, repeats), tokens


def peer(folder: Path, answers: list[list[int]], repeats: int, compiled: bool) -> tuple[float, float]:
    """Its time, and the largest shortfall of a token in our `answers`. A static cache makes it compile."""
    import torch
    import transformers

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if device == "cpu":
        common.note("There is no CUDA device, so transformers runs on the CPU.")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, use_kernels=False
    ).to(device)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    options = {"language": "en", "max_new_tokens": len(answers[0])}
    options |= {"cache_implementation": "static"} if compiled else {}

    def features(samples: np.ndarray) -> Any:
        found = extractor(samples, sampling_rate=RATE, return_tensors="pt", device=device)
        return found.input_features.to(device, dtype)

    def shortfall(tokens: list[int]) -> float:
        end = model.config.eos_token_id
        given = torch.tensor([[end + 1, end + 2, end + 5, end + 6, *tokens[:-1]]], device=device)
        logits = model(features(audio(0)), decoder_input_ids=given).logits[0, 3:, :end].float()
        return float(((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).max())

    with torch.no_grad():
        error = max(map(shortfall, answers))
        return best_ms(lambda samples: model.generate(features(samples), **options).tolist(), repeats), error


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument(
        "--no-compile", action="store_true", help="leave out the compiled peer, which takes minutes"
    )
    drivers.add_option(options)
    common.add_cache_options(options)
    args = options.parse_args()
    folder, program = (File("whisper", kind, "f16", args.small, "speech") for kind in ("folder", "pte"))
    ready = prepare([folder], args.jobs) and prepare([program], args.jobs)
    if args.prepare or not ready:
        sys.exit(not ready)
    count, repeats = (4, 1) if args.small else (TOKENS, 5)
    own = {
        driver: common.in_new_process(ours, program.path, driver, count, repeats)
        for driver in drivers.installed(args.drivers)
    }
    answers = [tokens for _, tokens in own.values()]
    rows = []
    for compiled in (False,) if args.no_compile else (False, True):
        ms, error = common.in_new_process(peer, folder.path, answers, repeats, compiled)
        if error > TOLERANCE or any(len(tokens) != count for tokens in answers):
            raise SystemExit(f"Our tokens are wrong: one is {error:.2f} deviations below the best.")
        cells = [f"{each:.0f} ({ms / each:.1f}x)" for each, _ in own.values()]
        rows.append(
            ["Static cache, compiled" if compiled else "As it comes", f"{ms:.0f}", *cells, f"{error:.3f}"]
        )
        common.note(" ".join(rows[-1]))
    header = [f"ms for {count} tokens", "transformers", *(f"Ours, {driver}" for driver in own), "Shortfall"]
    common.report(header, rows, args.json)


if __name__ == "__main__":
    main()
