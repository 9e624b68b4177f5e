"""GPU memory for inputs, outputs and activations, against the peak of live tensors in eager's graph."""

import numpy as np

import etwgpu
from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.summary import MODELS


def measure(model: str, small: bool) -> list[str]:
    x, y = np.load(File(model, "npz", small=small).path).values()
    live = int(File(model, "live", small=small).path.read_text())
    with etwgpu.load(File(model, "pte", small=small).path) as program:
        common.verified(program(x), y)
        activations = sum(executable.gpu_bytes for executable in program.method().executables)
        weights = program.stats.gpu_bytes - activations
    sizes = [f"{size / 2**20:.1f}" for size in (weights, activations, live)]
    return [MODELS[model], *sizes, f"{activations / live:.2f}x"]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = options.parse_args()
    prepare(File(model, kind, small=args.small) for model in args.models for kind in ("pte", "live", "npz"))
    header = ["f32, MiB", "Weights", "Activations", "Peak of live tensors", "Ratio"]
    common.report(header, [measure(model, args.small) for model in args.models], args.json)


if __name__ == "__main__":
    main()
