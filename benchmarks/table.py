"""etwgpu beside ONNX Runtime's WebGPU provider and PyTorch CUDA, from host input to host output."""

import importlib
import math
import statistics
import sys
import time
from itertools import product
from typing import Any

from benchmarks import common
from benchmarks.files import TRANSFORMERS, File, prepare
from benchmarks.runners import RUNNERS, TOLERANCE, measure

MODELS = {
    "mobilenetv2": "MobileNetV2 b1",
    "resnet50": "ResNet-50 b1",
    "resnet50-b32": "ResNet-50 b32",
    "vit": "ViT-B/16 b1",
    "minilm": "MiniLM-L6 1x128",
    "bert": "BERT-base 8x512",
    "whisper": "Whisper-tiny encoder",
}
TITLES = {
    "etwgpu": "etwgpu",
    "ort": "ORT WebGPU",
    "ort-capture": "ORT captured",
    "ort-fused": "ORT fused, captured",
    "torch": "PyTorch CUDA",
}
PEERS = {"vs ORT": ("ort", "ort-capture", "ort-fused"), "vs PyTorch": ("torch",)}

# By runner: "ms" and "error", or "failed" with the reason.
Row = dict[str, dict[str, Any]]


def best_ms(row: Row, *runners: str) -> float:
    """The least time among those of `runners` that ran, or NaN."""
    return min((row[name]["ms"] for name in runners if "ms" in row.get(name, {})), default=math.nan)


def cell(result: dict[str, Any], precision: str) -> str:
    if "ms" not in result:
        return "failed" if result else "-"
    warning = "" if result["error"] <= TOLERANCE[precision] else f" (error {result['error']:.0e})"
    return f"{result['ms']:.2f}{warning}"


def show(precision: str, rows: dict[str, Row], runners: list[str]) -> None:
    def figure(value: float, form: str) -> str:
        return "-" if math.isnan(value) else form.format(value)

    ratios = {
        title: [best_ms(row, *names) / best_ms(row, "etwgpu") for row in rows.values()]
        for title, names in PEERS.items()
        if set(names) & set(runners)
    }
    lines = [
        [
            MODELS[model],
            *(cell(row.get(name, {}), precision) for name in runners),
            *(figure(column[index], "{:.2f}x") for column in ratios.values()),
            figure(row.get("etwgpu", {}).get("error", math.nan), "{:.0e}"),
        ]
        for index, (model, row) in enumerate(rows.items())
    ]
    means = [math.exp(statistics.fmean(map(math.log, column))) for column in ratios.values()]
    lines.append(["Geometric mean", *[""] * len(runners), *(figure(mean, "{:.2f}x") for mean in means), ""])
    print()
    common.print_table([f"{precision}, ms", *(TITLES[name] for name in runners), *ratios, "Our error"], lines)


def preload(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    options.add_argument("--precisions", nargs="+", choices=TOLERANCE, default=list(TOLERANCE))
    options.add_argument("--calls", type=int, help="timed calls (default: 30, or 2 with --small)")
    options.add_argument("--jobs", type=int, help="processes for the exports (default: one a core)")
    options.add_argument("--timeout", type=float, default=600, help="seconds after which a run has failed")
    options.add_argument("--prepare", action="store_true", help="only fill the cache of exported files")
    args = options.parse_args()
    calls = args.calls or (2 if args.small else 30)

    def needs(precision: str, model: str, runner: str) -> tuple[File, File]:
        kind = RUNNERS[runner][0]
        program = File(model, kind, "f32" if kind == "pt" else precision, args.small)
        return program, File(model, "npz", small=args.small)

    start = time.perf_counter()
    runs = [
        (precision, model, runner)
        for precision, model, runner in product(args.precisions, args.models, args.runners)
        if runner != "ort-fused" or model in TRANSFORMERS
    ]
    workers = {} if args.prepare else {runner: common.Worker(args.timeout) for runner in args.runners}
    if "torch" in workers:
        modules = ("timm", "transformers.models.whisper.modeling_whisper")
        workers["torch"].pool.submit(preload, *modules)
    prepare((file for run in runs for file in needs(*run)), args.jobs)
    if args.prepare:
        return
    if "torch" in workers:
        workers["torch"](preload)  # so that nothing else runs while a clock does
    common.note(f"files ready after {time.perf_counter() - start:.0f} s")

    results: dict[str, dict[str, Row]] = {precision: {} for precision in args.precisions}
    for precision, model, runner in runs:
        program, reference = needs(precision, model, runner)
        result: dict[str, Any]
        began = time.perf_counter()
        try:
            result = workers[runner](measure, runner, program.path, reference.path, precision, calls)
            detail = f"error {result['error']:.0e}"
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"[:400]
            result = {"failed": detail}
        results[precision].setdefault(model, {})[runner] = result
        took = time.perf_counter() - began
        common.note(f"{precision} {model} {runner}: {cell(result, precision)}, {detail} [{took:.1f} s]")

    adapter = common.adapter_name()
    common.save({"adapter": adapter, "calls": calls, "small": args.small, "results": results}, args.json)
    print(f"{adapter}; median of {calls} calls. Ratios are the peer's best time over ours.")
    for precision, rows in results.items():
        show(precision, rows, args.runners)
    ours = [(row["etwgpu"], p) for p, rows in results.items() for row in rows.values() if "etwgpu" in row]
    sys.exit(not all(result.get("error", math.inf) <= TOLERANCE[p] for result, p in ours))
