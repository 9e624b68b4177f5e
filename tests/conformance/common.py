"""Runs a suite's cases, and counts what became of them."""

import argparse
import collections
import contextlib
import functools
import io
import json
import logging
import multiprocessing
import re
import sys
import warnings
from pathlib import Path

import torch

import etwgpu

PASSED, WRONG, REFUSED, UNEXPORTABLE = "passed", "FAILED", "refused", "not exportable"


@functools.cache
def quicken():
    """Spares torch its repeated search through all its ops, which triples the time of an export."""
    from torch._export import utils

    for name in ("_materialize_cpp_cia_ops", "_is_preservable_cia_op"):
        if hasattr(utils, name):
            setattr(utils, name, functools.cache(getattr(utils, name)))


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def executorch_exports(model, inputs, dynamic_shapes=None):
    """Whether ExecuTorch writes a file for it when no delegate is involved."""
    from executorch import exir

    with contextlib.suppress(Exception):
        exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return bool(exir.to_edge(exported, compile_config=config).to_executorch().buffer)
    return False


def _run(function, name):
    quicken()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        # torch prints each graph that it cannot trace.
        with contextlib.redirect_stderr(io.StringIO()):
            return name, function(name)
    except (Exception, etwgpu.Error) as error:
        return name, [(WRONG, brief(error))]


def main(doc, names, function, group=lambda name: "all"):
    """`function(name)` gives a verdict and a remark for each of that name's cases. Returns the counts."""
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("-n", type=int, default=1, help="processes")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep results here; redo only the rest")
    args = parser.parse_args()
    names = [name for name in names if re.search(args.k, name)]
    kept = args.resume.read_text().splitlines() if args.resume and args.resume.exists() else []
    results = {name: found for name, found in map(json.loads, kept) if name in names}
    todo = [name for name in names if name not in results or WRONG in dict(results[name])]
    with contextlib.ExitStack() as stack:
        each = (
            map
            if args.n == 1
            else stack.enter_context(multiprocessing.get_context("spawn").Pool(args.n)).imap_unordered
        )
        log = args.resume and stack.enter_context(args.resume.open("a", buffering=1))
        for name, found in each(functools.partial(_run, function), todo):
            results[name] = found
            if log:
                print(json.dumps([name, found]), file=log)
            for (verdict, remark), count in collections.Counter(map(tuple, found)).items():
                if verdict != PASSED:
                    print(f"{verdict}: {name} ({count}) {remark}", flush=True)
    counts = collections.defaultdict(collections.Counter)
    for name, found in results.items():
        counts[group(name)].update(verdict for verdict, _ in found)
    for title, counted in counts.items():
        print(f"{title}: " + ", ".join(f"{count} {verdict}" for verdict, count in counted.most_common()))
    total = sum(counts.values(), collections.Counter())
    sys.exit(bool(total[WRONG]) or total[REFUSED] > 0.05 * (total.total() - total[UNEXPORTABLE]))
