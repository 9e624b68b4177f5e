"""From a new process to the first result, imports included, against ONNX Runtime and against depth."""

import itertools
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import common, drivers
from benchmarks.drivers import DRIVERS
from benchmarks.files import CACHE, ROOT, File, prepare
from benchmarks.runners import RUNNERS, TOLERANCE

# Ours, which holds the plans and Dawn's blobs, then NVIDIA's and Mesa's.
NO_CACHES = {"ETWGPU_CACHE": "off", "__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
# The user's own may be turned off.
WARM_CACHE = {"ETWGPU_CACHE": str(CACHE / "startup")}
MODELS = {"resnet50": "ResNet-50", "stack20": "20 layers", "stack200": "200 layers"}
PRECISIONS = ("f32", "f16")
# A process of multiprocessing would have imported much of what etwgpu needs, before the clock starts.
PROCESS = """
import sys, time
import numpy as np

path, reference, runner, tolerance = sys.argv[1:]
x, y = np.load(reference).values()
{untimed}
began = time.perf_counter()
{timed}
print((time.perf_counter() - began) * 1e3)

from benchmarks import common, drivers
common.verified(result, y, float(tolerance))
if runner in drivers.DRIVERS:
    drivers.use(runner)
"""
OPEN_DEVICE = "from etwgpu.runtime.device import get_device; get_device()"
OURS = "import etwgpu; program = etwgpu.load(path); result = program(x)"
IMPORT_ORT = "from benchmarks.runners import ort_session"
ORT = "session = ort_session(path); result = session.run(None, {'x': x})[0]"


class Case(NamedTuple):
    model: str
    precision: str
    runner: str
    small: bool

    @property
    def files(self) -> tuple[File, File]:
        program = File(self.model, RUNNERS[self.runner][0], self.precision, self.small)
        return program, program.reference

    @property
    def device_is_open(self) -> bool:
        """The stacks show what depth costs, so they leave out what every model costs."""
        return self.model.startswith("stack")

    @property
    def title(self) -> str:
        runner = f"etwgpu on {self.runner}" if self.runner in DRIVERS else self.runner
        title = f"{MODELS[self.model]}, {self.precision}, {runner}"
        return f"{title}, device already open" if self.device_is_open else title

    @property
    def script(self) -> str:
        if self.runner == "ort":
            return PROCESS.format(untimed=IMPORT_ORT, timed=ORT)
        return PROCESS.format(untimed=OPEN_DEVICE if self.device_is_open else "", timed=OURS)


def applies(case: Case) -> bool:
    if case.runner == "ort":
        return case.model == "resnet50" and case.precision == "f32"
    return case.model == "resnet50" or case.precision == "f32"


def layout(
    models: Sequence[str], precisions: Sequence[str], runners: Sequence[str], small: bool
) -> list[Case]:
    cases = (Case(*choice, small) for choice in itertools.product(models, precisions, runners))
    return list(filter(applies, cases))


def all_files(small: bool) -> list[File]:
    return [file for case in layout(list(MODELS), PRECISIONS, ["wgpu", "ort"], small) for file in case.files]


def first_result(case: Case, warm: bool) -> float:
    """In milliseconds, or NaN if the process failed, which then has printed why."""
    environment = os.environ | (WARM_CACHE if warm else NO_CACHES)
    if warm:
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if case.runner in DRIVERS:
        environment["ETWGPU_DRIVER"] = case.runner
    arguments = [*(str(file.path) for file in case.files), case.runner, str(TOLERANCE[case.precision])]
    command = [sys.executable, "-c", case.script, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        common.note(f"{case.title} failed, with exit status {done.returncode}")
        return math.nan
    return float(done.stdout.split()[-1])


def medians(cases: list[Case], warm: bool, repeats: int) -> dict[Case, float]:
    # The cases take turns, so that a slow minute of the machine costs each the same.
    rounds = [[first_result(case, warm) for case in cases] for _ in range(repeats)]
    # NumPy's median is NaN if any of the times is.
    return dict(zip(cases, np.median(rounds, axis=0).tolist()))


def cell(times: dict[Case, float], case: Case) -> str:
    if math.isnan(times[case]):
        return "failed"
    on_wgpu = times.get(case._replace(runner="wgpu"), math.nan)
    if case.runner == "dawn" and not math.isnan(on_wgpu):
        return f"{times[case]:.0f} ({times[case] / on_wgpu:.2f} of wgpu's)"
    return f"{times[case]:.0f}"


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--runners", nargs="+", choices=("etwgpu", "ort"), default=["etwgpu", "ort"])
    options.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    drivers.add_option(options)
    options.add_argument("--repeats", type=int, default=5, help="processes for each figure (default: 5)")
    common.add_cache_options(options)
    args = options.parse_args()

    runners = drivers.installed(args.drivers) if "etwgpu" in args.runners else []
    if "ort" in args.runners:
        runners.append("ort")
    cases = layout(args.models, args.precisions, runners, args.small)
    if not cases:
        sys.exit("No row has these runners, models and precisions. Only resnet50 has f16, or ort in f32.")
    ready = prepare((file for case in cases for file in case.files), args.jobs)
    if args.prepare:
        sys.exit(not ready)
    for case in cases:
        first_result(case, warm=True)
    columns = [medians(cases, warm, args.repeats) for warm in (True, False)]
    rows = [[case.title, *(cell(times, case) for times in columns)] for case in cases]
    common.report(["ms to the first result", "Warm caches", "Cold caches"], rows, args.json)
    sys.exit(any(math.isnan(times[case]) for times in columns for case in cases if case.runner in DRIVERS))


if __name__ == "__main__":
    main()
