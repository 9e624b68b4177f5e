"""Prints the results of the main table, and the ratios that follow from them."""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.common import figure
from benchmarks.drivers import DRIVERS
from benchmarks.runners import TOLERANCE

MODELS = {
    "mobilenetv2": "MobileNetV2 b1",
    "resnet50": "ResNet-50 b1",
    "resnet50-b32": "ResNet-50 b32",
    "vit": "ViT-B/16 b1",
    "minilm": "MiniLM-L6 1x128",
    "bert": "BERT-base 8x512",
    "whisper": "Whisper-tiny encoder",
}
# It shows what a call costs by itself, and is part of no mean.
ONE_OP = "one-op"
ROWS = MODELS | {ONE_OP: "A program of one op"}
TITLES = {
    "wgpu": "Ours, wgpu",
    "dawn": "Ours, Dawn",
    "ort": "ORT WebGPU",
    "ort-capture": "ORT captured",
    "ort-fused": "ORT fused, captured",
    "torch": "CUDA eager",
    "cuda-graph": "CUDA graphs",
}
PEERS = {
    "vs ORT": ("ort", "ort-capture", "ort-fused"),
    "vs eager": ("torch",),
    "vs graphs": ("cuda-graph",),
}

# "ms", "rounds" and "error", or "failed" with the reason.
Result = dict[str, Any]
# By runner.
Row = dict[str, Result]
# By precision, then by model.
Results = dict[str, dict[str, Row]]
# By model. NaN where a time is missing.
Ratios = dict[str, float]


def best_ms(row: Row, *runners: str) -> float:
    """The least time among those of `runners` that ran, or NaN."""
    return min((row[name]["ms"] for name in runners if "ms" in row.get(name, {})), default=math.nan)


def judged_error(result: Result) -> float:
    return result.get("quantized_error", result.get("error", math.nan))


def is_right(result: Result, precision: str) -> bool:
    return judged_error(result) <= TOLERANCE[precision]


def cell(result: Result, precision: str) -> str:
    if "ms" not in result:
        return "failed" if result else "-"
    time = f"{result['ms']:.3f}" if result["ms"] < 1 else f"{result['ms']:.2f}"
    return time if is_right(result, precision) else f"{time} (error {judged_error(result):.0e})"


def largest_error(row: Row, runners: Sequence[str], key: str = "error") -> str:
    errors = [row[name][key] for name in runners if key in row.get(name, {})]
    if not errors:
        return "-"
    return "nan" if any(map(math.isnan, errors)) else f"{max(errors):.1e}"


def ratio_columns(results: Results, precision: str, runners: Sequence[str], ours: str) -> dict[str, Ratios]:
    """Each is another time over ours, so more is better."""
    rows = results[precision]

    def over_ours(others: dict[str, Row], *names: str) -> Ratios:
        return {
            model: best_ms(others.get(model, {}), *names) / best_ms(row, ours) for model, row in rows.items()
        }

    columns = {title: over_ours(rows, *names) for title, names in PEERS.items() if set(names) & set(runners)}
    if precision == "int8" and "f32" in results:
        columns["vs our f32"] = over_ours(results["f32"], ours)
    if set(DRIVERS) <= set(runners):
        columns["Dawn vs wgpu"] = {
            model: best_ms(row, "wgpu") / best_ms(row, "dawn") for model, row in rows.items()
        }
    return columns


def mean_and_worst(ratios: Ratios) -> tuple[float, float]:
    """Over the networks. One missing time leaves both unknown, since it could be the worst."""
    values = [ratio for model, ratio in ratios.items() if model != ONE_OP]
    if not values or any(map(math.isnan, values)):
        return math.nan, math.nan
    return statistics.geometric_mean(values), min(values)


def show_precision(results: Results, precision: str, ours: str) -> None:
    rows = results[precision]
    runners = [name for name in TITLES if any(name in row for row in rows.values())]
    ratios = ratio_columns(results, precision, runners, ours)
    errors = {"Our error": (list(DRIVERS), "error")}
    if precision == "int8":
        errors["Against int8 eager"] = (list(DRIVERS), "quantized_error")
    if "cuda-graph" in runners:
        errors["CUDA's"] = (["cuda-graph"], "error")
    lines = [
        [
            ROWS[model],
            *(cell(row.get(name, {}), precision) for name in runners),
            *(figure(column[model], "{:.2f}x") for column in ratios.values()),
            *(largest_error(row, *source) for source in errors.values()),
        ]
        for model, row in rows.items()
    ]
    totals = zip(*map(mean_and_worst, ratios.values()))
    for title, values in zip(("Geometric mean", "Worst network"), totals):
        figures = [figure(value, "{:.2f}x") for value in values]
        lines.append([title, *[""] * len(runners), *figures, *[""] * len(errors)])
    print()
    common.print_table([f"{precision}, ms", *(TITLES[name] for name in runners), *ratios, *errors], lines)


def show(report: dict[str, Any]) -> None:
    results: Results = report["results"]
    print(f"{report['adapter']}; the median of {report['rounds']} rounds in turns.")
    print(f"A ratio is the other's best time over ours on {report['ours']}. Errors are against f32 eager.")
    for precision, rows in results.items():
        show_precision(results, precision, report["ours"])
        for model, row in rows.items():
            for runner, result in row.items():
                if "failed" in result:
                    print(f"\n{ROWS[model]}, {TITLES[runner]}, failed: {result['failed']}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("json", type=Path, help="written by python -m benchmarks --json")
    show(json.loads(options.parse_args().json.read_text()))


if __name__ == "__main__":
    main()
