"""A model under `torch.compile(backend="etwgpu")` beside its exported file, in one process."""

import statistics
import sys
from functools import partial

from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.runners import TOLERANCE

TITLES = {"bert": "BERT-base 8x512", "resnet50-b32": "ResNet-50 b32", "resnet50": "ResNet-50 b1"}


def measure(file: File, turns: int) -> list[str]:
    import torch

    import etwgpu
    from benchmarks import models
    from etwgpu.dynamo.backend import compile_graph

    model, x = models.build(file.model, file.small)
    _, expected = common.load_reference(file.reference.path)
    fast = torch.compile(model, backend=compile_graph, options={"precision": file.precision})
    with torch.inference_mode(), etwgpu.load(file.path) as program:
        calls = [partial(program, x), partial(fast, x)]
        first = common.elapsed_ms(calls[1]) / 1e3
        error = max(common.verified(call(), expected, TOLERANCE[file.precision]) for call in calls)
        common.warm_up(calls[0], 0 if file.small else 500)
        times = [[common.turn_ms(call, 10) for call in calls] for _ in range(turns)]
    exported, compiled = map(statistics.median, zip(*times))
    figures = [f"{exported:.2f}", f"{compiled:.2f}", f"{compiled / exported - 1:+.0%}", f"{first:.1f}"]
    return [f"{TITLES[file.model]}, {file.precision}", *figures, f"{error:.0e}"]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    options.add_argument("--precisions", nargs="+", choices=("f32", "f16"), default=["f32", "f16"])
    common.add_cache_options(options)
    args = options.parse_args()
    files = [
        File(model, "pte", precision, args.small) for model in args.models for precision in args.precisions
    ]
    ready = prepare([*files, *dict.fromkeys(file.reference for file in files)], args.jobs)
    if args.prepare or not ready:
        sys.exit(not ready)
    rows = []
    for file in files:
        rows.append(common.in_new_process(measure, file, 1 if args.small else 7))
        common.note(" ".join(rows[-1]))
    header = ["ms a call", "Exported", "Compiled", "Difference", "Its first call, s", "Error"]
    common.report(header, rows, args.json)


if __name__ == "__main__":
    main()
