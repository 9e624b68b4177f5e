"""What dynamic shapes cost: against a static export at the same shape, and at a shape not seen before."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import etwgpu
from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.summary import MODELS

DEFAULT = ["mobilenetv2", "resnet50", "resnet50-b32", "minilm", "bert"]


def other_shapes(x: Any, count: int) -> Iterator[Any]:
    """Inputs a little shorter in the last dimension, each of another size."""
    return (np.ascontiguousarray(x[..., :-cut]) for cut in range(1, count + 1))


def measure(model: str, small: bool) -> list[str]:
    x, y = np.load(File(model, "npz", small=small).path).values()
    calls = 2 if small else 30
    with (
        etwgpu.load(File(model, "pte", small=small).path) as static,
        etwgpu.load(File(model, "dynamic", small=small).path) as dynamic,
    ):
        for program in (static, dynamic):
            common.verified(program(x), y)
            common.median_ms(partial(program, x), 1)
        # In turns, since the host's speed drifts.
        pairs = [[common.elapsed_ms(partial(p, x)) for p in (static, dynamic)] for _ in range(4 * calls)]
        fixed, free = map(statistics.median, zip(*pairs))
        # By the third call at a shape, all that can be done ahead has been.
        times = [[common.elapsed_ms(partial(dynamic, x)) for _ in range(3)] for x in other_shapes(x, calls)]
        extra = [first - third for first, _, third in times]
    figures = f"{fixed:.2f}", f"{free:.2f}", f"{free / fixed - 1:+.0%}", f"{statistics.median(extra):.2f}"
    return [MODELS[model], *figures]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=DEFAULT, default=DEFAULT)
    args = options.parse_args()
    prepare(
        File(model, kind, small=args.small) for model in args.models for kind in ("dynamic", "pte", "npz")
    )
    header = ["f32, ms", "Static", "Dynamic", "Difference", "A new shape adds"]
    common.report(header, [measure(model, args.small) for model in args.models], args.json)


if __name__ == "__main__":
    main()
