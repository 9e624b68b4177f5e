"""Times the other ways to run each kernel of a graph, and remembers the fastest for the adapter."""

import collections
import contextlib
import hashlib
import json
import logging
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etwgpu import cache
from etwgpu.errors import Error
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, TensorType
from etwgpu.plan.plan import Options
from etwgpu.plan.target import Target
from etwgpu.runtime import plan_cache
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore

CALLS = 5
WARM_UP_SECONDS = 0.5
# The default stays unless another way takes less than this share of its time.
MARGIN = 0.97
# The relative error between two orders of summation that is still rounding, by precision.
ROUNDING = {"f32": 1e-4, "f16": 1e-2}


def tuned(graph: Graph, store: WeightStore, options: Options, target: Target) -> Options:
    """`options` with the best choice for each problem that `graph` has at its typical sizes."""
    if "timestamp-query" not in store.device.features:
        logging.getLogger("etwgpu").warning(
            f"{store.device.name} has no timestamp queries, so nothing is tuned."
        )
        return options
    path = _path(store, target, options)
    problems = plan_cache.cached_plan(graph, store.data, target, options).problems
    known = {problem: n for problem, n in _load(path).items() if n in range(problems.get(problem, 0))}
    if new := {problem: count for problem, count in problems.items() if count > 1 and problem not in known}:
        # With a store of its own, the trials leave the program's state alone.
        with contextlib.closing(store.twin()) as own:
            known |= _race(graph, own, options, target, new)
        if path:
            with contextlib.suppress(OSError):
                cache.save(path, json.dumps(_load(path) | known).encode())
    return replace(options, choices=tuple((p, known[p]) for p in problems if known.get(p)))


def _race(
    graph: Graph, store: WeightStore, options: Options, target: Target, problems: dict[str, int]
) -> dict[str, int]:
    """Round `n` runs candidate `n` of every problem, and counts only if its results are the first round's."""
    inputs = _inputs(graph)
    first = None
    previous = None
    times: dict[str, dict[int, float]] = {problem: {} for problem in problems}
    for n in range(max(problems.values())):
        choices = tuple((problem, n) for problem, count in problems.items() if n < count)
        trial = GraphRunner(graph, store, replace(options, choices=choices), target)
        try:
            store.reset()
            results = trial.run(inputs)
            first = results if n == 0 else first
            if first is not None and all(_agrees(a, b, graph.precision) for a, b in zip(results, first)):
                for problem, seconds in _times(trial, inputs).items():
                    if n < problems.get(problem, 0):
                        times[problem][n] = seconds
        except Error as error:
            if n == 0:
                logging.getLogger("etwgpu").warning(f"Nothing is tuned, since made-up inputs fail: {error}")
                return {}
        finally:
            # The last trial keeps the weights on the GPU until this one holds them.
            if previous:
                previous.close()
            previous = trial
    return {problem: _winner(own) for problem, own in times.items() if own.get(0) != np.inf}


def _winner(times: dict[int, float]) -> int:
    return min(times, key=lambda n: times[n] * (1 if n else MARGIN), default=0)


def _times(trial: GraphRunner, inputs: list[Any]) -> dict[str, float]:
    seconds: dict[str, float] = collections.defaultdict(float)
    trial.exercise(inputs, 0 if trial.target.software else WARM_UP_SECONDS)
    for timings in zip(*(trial.profile(inputs) for _ in range(CALLS))):
        problems = timings[0].dispatch.problem.split("\n")
        # A clock that reads zero says nothing.
        took = statistics.median([timing.seconds for timing in timings if timing.seconds > 0] or [np.inf])
        for problem in problems:
            seconds[problem] += took / len(problems)
    return seconds


def _inputs(graph: Graph) -> list[Any]:
    """Random floats. Integers are ones, which is a valid token, position and mask."""
    random = np.random.default_rng(0)

    def made(kind: Any) -> Any:
        if not isinstance(kind, TensorType):
            return sym.typical(kind)
        shape = list(map(sym.typical, kind.shape))
        values = np.asarray(random.standard_normal(shape, np.float32))
        if kind.dtype is DType.bfloat16:
            return np.asarray(values.view(np.uint32) >> 16).astype(np.uint16)
        return (values if "float" in kind.dtype.name else np.ones(shape)).astype(kind.dtype.numpy)

    return [made(spec.type) for spec in graph.inputs]


def _agrees(result: Any, first: Any, precision: str) -> bool:
    if not isinstance(first, np.ndarray) or first.shape != result.shape:
        return not isinstance(first, np.ndarray) and result == first
    limit = ROUNDING["f16" if first.itemsize == 2 else precision]
    a, b = (_from_bfloat16(x) if x.dtype == np.uint16 else x for x in (result, first))
    a, b = (np.nan_to_num(x.astype(np.result_type(x, np.float64)), posinf=1e30, neginf=-1e30) for x in (a, b))
    return bool(np.linalg.norm(a - b) <= limit * np.linalg.norm(b))


def _from_bfloat16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def _path(store: WeightStore, target: Target, options: Options) -> Path | None:
    folder = cache.cache_dir()
    adapter = sorted(store.device.adapter.info.items())
    key = f"{adapter} {target} {options.split} {plan_cache.source_digest()}"
    return folder and folder / "tuning" / hashlib.sha256(key.encode()).hexdigest()


def _load(path: Path | None) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return {k: n for k, n in json.loads(path.read_bytes()).items() if type(n) is int} if path else {}
    return {}
