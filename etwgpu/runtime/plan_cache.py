"""Keeps plans on disk, so that a model is planned once."""

import contextlib
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from etwgpu import collector
from etwgpu.cache import cache_dir, load, save
from etwgpu.ir.graph import Graph
from etwgpu.ir.size_table import SizeTable
from etwgpu.ir.sym import Sym
from etwgpu.plan.codec import from_json, to_json
from etwgpu.plan.plan import Options, Plan, Shader
from etwgpu.plan.target import Target
from etwgpu.serialization.deferred import BlobNodes

Data = Callable[[str], memoryview]
# Is shown each shader as soon as it is made, and whether it has parameters.
Ready = Callable[[Shader, bool], object]

# The folders of the package that no plan depends on.
_UNRELATED = (
    "__pycache__",
    "backend",
    "bridge",
    "cli",
    "dynamo",
    "llm",
    "partitioner",
    "profiler",
    "testing",
    "web",
)
# Size expressions are interned in one table, which two planners must not write at once.
_planning = threading.RLock()


def cached_plan(
    graph: Graph, data: Data, target: Target, options: Options, ready: Ready | None = None
) -> Plan:
    """The compiler is imported only if the plan has to be made."""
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

        plan = make_plan(graph, watched, target, options, ready)
        if _has_custom_ops(graph):
            return plan
        entry = {"constants": _digests(read, data), "plan": to_json(plan)}
        with contextlib.suppress(OSError):
            save(path, zlib.compress(json.dumps(entry).encode(), 1))
        return plan


def make_plan(graph: Graph, data: Data, target: Target, options: Options, ready: Ready | None) -> Plan:
    from etwgpu import planner

    with collector.paused():
        return planner.plan(graph, data, target, options, ready)


def _has_custom_ops(graph: Graph) -> bool:
    """Their definitions may follow from anything in the process, so no key could tell a change."""
    from etwgpu import ops

    return any(node.op in ops.CUSTOM for node in graph.nodes)


def _digests(keys: Iterable[str], data: Data) -> dict[str, str]:
    return {key: hashlib.sha256(data(key)).hexdigest() for key in keys}


def _key(graph: Graph, target: Target, options: Options) -> str:
    table = SizeTable()

    def plain(value: Any) -> Any:
        if isinstance(value, BlobNodes):
            return {"blob": value.digest}
        if isinstance(value, Sym):
            return {"row": table.add(value)}
        return vars(value) if is_dataclass(value) else {"repr": repr(value)}

    text = json.dumps([graph, target, options], default=plain) + repr(table.rows) + source_digest()
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def source_digest() -> str:
    """Changes with any code that reads a file or plans it."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        inner[:] = sorted(set(inner).difference(_UNRELATED))
        for name in sorted(names):
            if name.endswith((".py", ".wgsl", ".fbs", ".txt")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.hexdigest()
