"""Runs a suite's cases, and counts what became of them."""

import argparse
import collections
import contextlib
import functools
import io
import json
import logging
import multiprocessing
import random
import re
import sys
import time
import warnings
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import torch

from etwgpu import exporter
from etwgpu.testing import other_values
from etwgpu.testing.layers import cloned
from tests.speedups import quicken_exports

PASSED = "passed"
# It was called again, but it has no elements to change, or eager accepts no other values.
PASSED_ALIKE = "passed with one input"
WRONG = "FAILED"
UNEXPORTABLE = "not exportable"


@dataclass(frozen=True)
class Suite:
    """`run(name)` gives a verdict and a remark for each of that name's cases. Counts are by `group(name)`."""

    names: Callable
    run: Callable
    group: Callable


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def sequence(first, eager, choices=None):
    """`first`, other values that `eager` accepts, and `first` again."""
    for _, other in other_values.candidates(first) if choices is None else choices:
        try:
            eager(cloned(other))
        except Exception:
            continue
        return [first, other, first]
    return [first, first]


def passed(calls):
    return (PASSED if len(calls) > 2 else PASSED_ALIKE), ""


def fails_upstream(error, module, inputs, dynamic_shapes=None):
    """Whether an export's `error` is torch's or ExecuTorch's: they fail too, with none of our code."""
    from executorch import exir

    if isinstance(error, exporter.NotTraceable):
        return True
    try:
        with torch.no_grad():
            exported = torch.export.export(module, cloned(inputs), dynamic_shapes=dynamic_shapes)
        edge = exir.to_edge(exported, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    except Exception as theirs:
        # Another kind of error than theirs would be a crash of our own.
        return any(type(cause) is type(theirs) for cause in _causes(error))
    try:
        edge.to_executorch()
    except Exception as theirs:
        # Alone, ExecuTorch fails here for every op that it has no kernel for, so the very words must match.
        return any(repr(cause) == repr(theirs) for cause in _causes(error))
    return False


def _causes(error):
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def run_case(run, name):
    """The name, its verdicts, and the seconds of CPU that it took."""
    quicken_exports()
    torch.manual_seed(0)
    began = time.process_time()
    # torch prints each graph that it cannot trace.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        try:
            found = run(name)
        except Exception as error:
            found = [(WRONG, brief(error))]
    return name, found, time.process_time() - began


def seeded_slice(names, count, seed):
    return random.Random(seed).sample(sorted(names), min(count, len(names)))


def failures(results):
    """What fails a run, given the verdicts by name: each wrong case, or that nothing was compared."""
    verdicts = [(name, *pair) for name, found in results.items() for pair in found]
    wrong = [f"{name}: {remark}" for name, verdict, remark in verdicts if verdict == WRONG]
    if not wrong and not any(verdict in (PASSED, PASSED_ALIKE) for _, verdict, _ in verdicts):
        return ["no case was compared"]
    return wrong


def _quiet():
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def _each(suite, names, processes):
    run = functools.partial(run_case, suite.run)
    if processes == 1:
        yield from map(run, names)
        return
    # Unlike multiprocessing's pool, this one raises if a worker dies.
    with futures.ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _quiet) as pool:
        for done in futures.as_completed([pool.submit(run, name) for name in names]):
            yield done.result()


def main(doc, suite):
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("-n", type=int, default=1, help="processes")
    parser.add_argument("--slice", type=int, metavar="COUNT", help="only this many names, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep results here; redo only the rest")
    args = parser.parse_args()
    _quiet()
    names = [name for name in suite.names() if re.search(args.k, name)]
    if args.slice is not None:
        names = seeded_slice(names, args.slice, args.seed)
    kept = args.resume.read_text().splitlines() if args.resume and args.resume.exists() else []
    results = {name: found for name, found, *_ in map(json.loads, kept) if name in names}
    todo = [name for name in names if name not in results or WRONG in dict(results[name])]
    seconds = 0.0
    for name, found, took in _each(suite, todo, args.n):
        results[name] = found
        seconds += took
        if args.resume:
            with args.resume.open("a") as log:
                print(json.dumps([name, found, round(took, 2)]), file=log)
        for (verdict, remark), count in collections.Counter(map(tuple, found)).items():
            if verdict not in (PASSED, PASSED_ALIKE):
                print(f"{verdict}: {name} ({count}) {remark}", flush=True)
    counts = collections.defaultdict(collections.Counter)
    for name, found in results.items():
        counts[suite.group(name)].update(verdict for verdict, _ in found)
    for title, counted in counts.items():
        print(f"{title}: " + ", ".join(f"{count} {verdict}" for verdict, count in counted.most_common()))
    print(f"{len(todo)} names took {seconds:.0f} s of CPU.")
    if failed := failures(results):
        sys.exit(f"{len(failed)} failed, first {failed[0]}")
