"""Fills the cache of exported files for several benchmarks at once. It needs no GPU."""

import argparse
import sys
import time

from benchmarks import common, kernels, llm, quantized, startup, table
from benchmarks.files import prepare

BENCHMARKS = {
    "kernels": kernels.all_files,
    "llm": llm.all_files,
    "table": table.all_files,
    "quantized": quantized.all_files,
    "startup": startup.all_files,
}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    options.add_argument(
        "--small", action="store_true", help="tiny sizes, to check the benchmarks themselves"
    )
    options.add_argument("--jobs", type=int, help="exports at once (default: as cores and memory allow)")
    args = options.parse_args()
    began = time.perf_counter()
    ready = prepare((file for name in args.only for file in BENCHMARKS[name](args.small)), args.jobs)
    common.note(f"{'all' if ready else 'not all'} files ready after {time.perf_counter() - began:.0f} s")
    sys.exit(not ready)


if __name__ == "__main__":
    main()
