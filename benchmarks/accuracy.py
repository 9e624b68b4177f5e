"""The error of f16 against f32 eager with pretrained weights, which it downloads, on each driver."""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import common, drivers
from benchmarks.files import File, prepare
from benchmarks.runners import TOLERANCE

MODELS = {
    "minilm": "MiniLM-L6 1x128",
    "resnet50": "ResNet-50 b1",
    "whisper": "Whisper-tiny encoder",
    "vit": "ViT-B/16 b1",
    "bert": "BERT-base 1x128",
}


def error(file: File, driver: str) -> float:
    import etwgpu

    drivers.use(driver)
    (x,), y = common.load_reference(file.reference.path)
    with etwgpu.load(file.path) as program:
        result = program(x)
        if program.stats.cpu_ops:
            raise RuntimeError(f"ops ran on the CPU: {program.stats.cpu_ops}")
    return common.relative_error(result, y)


def measure(file: File, driver: str) -> float:
    """NaN if it failed."""
    try:
        value = common.in_new_process(error, file, driver)
    except Exception as failure:
        common.note(f"{MODELS[file.model]} on {driver} failed: {common.reason(failure)}")
        return math.nan
    common.note(f"{MODELS[file.model]} on {driver}: {value:.1e}")
    return value


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "resnet50", "whisper"])
    options.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    drivers.add_option(options)
    common.add_cache_options(options)
    args = options.parse_args()
    programs = [File(model, "pte", "f16", recipe="pretrained") for model in args.models]
    ready = prepare([*programs, *(file.reference for file in programs)], args.jobs)
    if args.prepare:
        sys.exit(not ready)
    names = drivers.installed(args.drivers)
    errors = [[measure(file, driver) for driver in names] for file in programs]
    rows = [[MODELS[model], *(f"{value:.1e}" for value in row)] for model, row in zip(args.models, errors)]
    common.report(["f16 against f32 eager", *names], rows, args.json)
    if not all(value <= TOLERANCE["f16"] for row in errors for value in row):
        sys.exit(f"A run failed, or an error is above {TOLERANCE['f16']}.")


if __name__ == "__main__":
    main()
