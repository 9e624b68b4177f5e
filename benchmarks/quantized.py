"""Int8 ResNet-50 against our own f32, and the int4 GEMV against the copy bandwidth."""

import statistics
import sys
from functools import partial

import numpy as np

import etwgpu
from benchmarks import common, drivers, sizes
from benchmarks.files import QUANTIZED, File, prepare
from benchmarks.runners import TOLERANCE
from etwgpu import profiler

MEASURES = (
    "ResNet-50 b32 in f32, ms",
    "ResNet-50 b32 in int8, ms",
    "int8 speed over f32",
    "Int4 GEMV 16384x2048, GB/s",
    "Its share of the copy bandwidth",
)
FAILED = ["failed"] * len(MEASURES)


def programs(small: bool) -> tuple[File, File, File]:
    return (
        File("resnet50-b32", "pte", "f32", small),
        File("resnet50-b32", "pte", "int8", small),
        File("gemv", "pte", "f32-int4", small, "operators"),
    )


def all_files(small: bool) -> list[File]:
    return [*programs(small), *(file.reference for file in programs(small))]


def resnet_ms(plain_file: File, int8_file: File) -> list[float]:
    """The time of a call in f32 and in int8."""
    (x,), y = common.load_reference(plain_file.reference.path)
    with etwgpu.load(plain_file.path) as plain, etwgpu.load(int8_file.path) as int8:
        common.verified(plain(x), y)
        common.verified(int8(x), np.load(int8_file.path.with_name(QUANTIZED)), TOLERANCE["int8"])
        common.warm_up(partial(plain, x), 300)
        calls = 1 if plain_file.small else 6
        rounds = [[common.turn_ms(partial(each, x), calls) for each in (plain, int8)] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds)]


def gemv_bytes_per_second(file: File) -> float:
    """Of a chain of products, launch gaps included."""
    (x,), _ = common.load_reference(file.reference.path)
    with etwgpu.load(file.path) as program:
        common.verified(program(x), np.load(file.path.with_name(QUANTIZED)))
        ms = common.median_ms(lambda: list(program.map([x] * 10)), 10) / 10
    size = sizes.chain(file.small)
    return size.length * size.rows * size.columns * (1 / 2 + 2 / 32) / ms * 1e3


def measure(driver: str, small: bool) -> list[str]:
    device = drivers.use(driver)
    plain_file, int8_file, gemv_file = programs(small)
    plain, int8 = resnet_ms(plain_file, int8_file)
    speed = gemv_bytes_per_second(gemv_file)
    copy = profiler.ceilings(device).bytes_per_second
    return [
        f"{plain:.2f}",
        f"{int8:.2f}",
        f"{plain / int8:.2f}x",
        f"{speed / 1e9:.4g}",
        f"{speed / copy:.0%}",
    ]


def column(driver: str, small: bool) -> list[str]:
    try:
        return common.in_new_process(measure, driver, small)
    except Exception as error:
        common.note(f"{driver} failed: {common.reason(error)}")
        return FAILED


def main() -> None:
    options = common.parser(__doc__)
    drivers.add_option(options)
    common.add_cache_options(options)
    args = options.parse_args()
    ready = prepare(all_files(args.small), args.jobs)
    if args.prepare or not ready:
        sys.exit(not ready)
    names = drivers.installed(args.drivers)
    columns = [column(driver, args.small) for driver in names]
    common.report(["Measure", *names], list(zip(MEASURES, *columns)), args.json)
    sys.exit(FAILED in columns)


if __name__ == "__main__":
    main()
