"""Keeps plans on disk, so that a model is planned once."""

import contextlib
import gc
import hashlib
import json
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import etwgpu.planner
from etwgpu.cache import cache_dir as cache_dir
from etwgpu.cache import load, save
from etwgpu.ir.graph import Graph
from etwgpu.ir.size_table import SizeTable
from etwgpu.ir.sym import Sym
from etwgpu.plan.codec import from_json, to_json
from etwgpu.plan.plan import Options, Plan
from etwgpu.plan.target import Target
from etwgpu.planner import Ready

Data = Callable[[str], memoryview]

# A plan that was made faster than this is not worth a file.
WORTH_SECONDS = 0.02
# Size expressions are interned in one table, which two planners must not write at once.
_planning = threading.RLock()


def cached_plan(
    graph: Graph, data: Data, target: Target, options: Options, ready: Ready | None = None
) -> Plan:
    with _planning:
        if (folder := cache_dir()) is None:
            return make_plan(graph, data, target, options, ready)
        path = folder / "plans" / _key(graph, target, options)
        # The checksum of zlib catches damage.
        with contextlib.suppress(OSError, zlib.error, ValueError, LookupError, TypeError):
            entry = json.loads(zlib.decompress(load(path)))
            if entry["constants"] == _digests(entry["constants"], data):
                return from_json(entry["plan"])
        read: set[str] = set()

        def watched(key: str) -> memoryview:
            read.add(key)
            return data(key)

        began = time.perf_counter()
        plan = make_plan(graph, watched, target, options, ready)
        if time.perf_counter() - began >= WORTH_SECONDS:
            entry = {"constants": _digests(read, data), "plan": to_json(plan)}
            with contextlib.suppress(OSError):
                save(path, zlib.compress(json.dumps(entry).encode(), 1))
        return plan


def make_plan(graph: Graph, data: Data, target: Target, options: Options, ready: Ready | None) -> Plan:
    # Planning makes many objects that live on, and the collector would walk them again and again.
    collecting = gc.isenabled()
    try:
        gc.disable()
        return etwgpu.planner.plan(graph, data, target, options, ready)
    finally:
        if collecting:
            gc.enable()


def _digests(keys: Iterable[str], data: Data) -> dict[str, str]:
    return {key: hashlib.sha256(data(key)).hexdigest() for key in keys}


def _key(graph: Graph, target: Target, options: Options) -> str:
    table = SizeTable()

    def plain(value: Any) -> Any:
        if isinstance(value, Sym):
            return {"row": table.add(value)}
        return vars(value) if hasattr(value, "__dataclass_fields__") else {"repr": repr(value)}

    text = json.dumps([graph, target, options], default=plain) + repr(table.rows) + source_digest()
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def source_digest() -> str:
    """Changes with any code of the package, so with all the code that plans."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for file in sorted(package.rglob("*")):
        if file.suffix in (".py", ".wgsl"):
            digest.update(file.read_bytes())
    return digest.hexdigest()
