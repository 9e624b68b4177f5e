"""From a new process to the first result, imports included, against ONNX Runtime and against depth."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.runners import RUNNERS

# Ours, NVIDIA's and Mesa's.
NO_CACHES = {"ETWGPU_CACHE": "off", "__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
DEPTHS = ("stack20", "stack200")
# A process of multiprocessing would have imported much of what etwgpu needs, before the clock starts.
PROCESS = """
import sys, time
import numpy as np

path, reference = sys.argv[1:]
x, y = np.load(reference).values()
{untimed}
began = time.perf_counter()
{timed}
print((time.perf_counter() - began) * 1e3)

from benchmarks.common import verified
verified(result, y)
"""
OURS = "import etwgpu; program = etwgpu.load(path); result = program(x)"
# By name: the runner whose file it takes, what comes before the clock starts, and what is timed.
CASES = {
    "etwgpu": ("etwgpu", "", OURS),
    "ort": (
        "ort",
        "from benchmarks.runners import ort_session",
        "session = ort_session(path); result = session.run(None, {'x': x})[0]",
    ),
    "open": ("etwgpu", "from etwgpu.runtime.device import get_device; get_device()", OURS),
}


def files(model: str, case: str, small: bool) -> list[File]:
    return [File(model, kind, small=small) for kind in (RUNNERS[CASES[case][0]][0], "npz")]


def first_result(model: str, case: str, small: bool, warm: bool) -> float:
    """In milliseconds."""
    _, untimed, timed = CASES[case]
    paths = [str(file.path) for file in files(model, case, small)]
    environment = os.environ | ({} if warm else NO_CACHES)
    if warm:
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", PROCESS.format(untimed=untimed, timed=timed), *paths]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return float(done.stdout.split()[-1])


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--runners", nargs="+", choices=("etwgpu", "ort"), default=["etwgpu", "ort"])
    options.add_argument("--repeats", type=int, default=5, help="processes for each figure (default: 5)")
    args = options.parse_args()

    rows = {f"ResNet-50, {runner}": ("resnet50", runner) for runner in args.runners}
    rows |= {f"{model[5:]} layers, etwgpu, device already open": (model, "open") for model in DEPTHS}
    prepare(file for model, case in rows.values() for file in files(model, case, args.small))
    for row in rows.values():
        first_result(*row, args.small, warm=True)
    columns = []
    for warm in (True, False):
        # The rows take turns, so that a slow minute of the machine costs each the same.
        rounds = [
            [first_result(*row, args.small, warm) for row in rows.values()] for _ in range(args.repeats)
        ]
        columns.append([f"{statistics.median(times):.0f}" for times in zip(*rounds)])
    common.report(
        ["ms to the first result", "Warm caches", "Cold caches"], list(zip(rows, *columns)), args.json
    )


if __name__ == "__main__":
    main()
