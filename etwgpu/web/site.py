"""Writes the files of a site."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu.errors import Error
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import SEED_KEY, Graph
from etwgpu.plan.codec import Json
from etwgpu.plan.plan import Options
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.serialization import model
from etwgpu.serialization.files import replacing
from etwgpu.serialization.pte import Source
from etwgpu.web import manifest

# Below the limit on a file's size at the usual static hosts.
SHARD_BYTES = 24 << 20
# A page that lacks this is the user's own, and stays.
MARK = b'<meta name="generator" content="etwgpu">'
_HASHED = re.compile(r"(weights|plans|sample)-[0-9a-f]{16}\.(bin|json)")


def write(
    source: Source,
    folder: Path,
    *,
    title: str = "Model",
    data: Source | Sequence[Source] | None = None,
    sample: tuple[str, Mapping[str, Any], Mapping[str, Any]] | None = None,
    targets: Iterable[str] = manifest.TARGETS,
    progress: Callable[[Sequence[Any], str], Iterable[Any]] = lambda items, _: items,
) -> list[str]:
    """Returns the names of the files. `sample` is a method, with its inputs and outputs by name."""
    file = model.read(source, data)
    graphs: list[tuple[Graph, Options]] = []
    file.named[SEED_KEY] = memoryview(bytes(8))
    planned = steps_of(file)
    manifest.refuse_host_work(planned)
    methods = {name: manifest.describe(file.methods[name], planned[name], graphs) for name in planned}
    made = {
        name: manifest.plans(graphs, file.data, manifest.TARGETS[name])
        for name in progress(list(targets), "Planning")
    }
    keys = [
        b["key"]
        for plans, _ in made.values()
        for plan in plans
        for b in plan["buffers"]
        if b["kind"] != "derived"
    ]
    keys += [stored.get("key") for method in methods.values() for _, stored in method["stored"]]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror}.") from error
    names = []

    def put(name: str, contents: bytes) -> Json:
        digest = hashlib.sha256(contents).hexdigest()
        names.append(name.format(digest[:16]))
        with replacing(folder / names[-1]) as out:
            out.write(contents)
        return {"file": names[-1], "bytes": len(contents), "sha256": digest}

    places: dict[str, list[int]] = {}
    shards = [put("weights-{}.bin", shard) for shard in _shards({k: file.data(k) for k in keys if k}, places)]
    variants = [
        {"name": name, **needs, **put("plans-{}.json", _json(plans))} for name, (plans, needs) in made.items()
    ]
    top = {"version": manifest.VERSION, "title": title, "methods": list(methods.items()), "plans": variants}
    top |= {"shards": shards, "places": list(places.items()), "seed": SEED_KEY}
    if sample:
        top["sample"] = _sample(*sample, put)
    page = folder / "index.html"
    for static in resources.files(__package__).joinpath("static").iterdir():
        if static.name not in (page.name, "page.js") or not page.exists() or MARK in page.read_bytes():
            put(static.name, static.read_bytes())
    put("model.json", _json(top))
    for old in folder.iterdir():
        if _HASHED.fullmatch(old.name) and old.name not in names:
            old.unlink()
    return names


def _shards(parts: Mapping[str, memoryview], places: dict[str, list[int]]) -> Iterator[bytes]:
    """The parts end to end, each at a multiple of 16 bytes. `places` gains their offsets and lengths."""
    shard = bytearray()
    offset = 0
    for key, part in parts.items():
        places[key] = [offset, part.nbytes]
        offset += part.nbytes + -part.nbytes % 16
        for rest in (part, memoryview(bytes(-part.nbytes % 16))):
            while len(rest):
                room = SHARD_BYTES - len(shard)
                shard += rest[:room]
                rest = rest[room:]
                if len(shard) == SHARD_BYTES:
                    yield bytes(shard)
                    shard.clear()
    if shard:
        yield bytes(shard)


def _sample(
    method: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], put: Callable[[str, bytes], Json]
) -> Json:
    contents = bytearray()

    def one(value: Any) -> Json:
        if not isinstance(value, np.ndarray):
            return {"value": value}
        place = [len(contents), value.nbytes]
        contents.extend(value.tobytes() + bytes(-value.nbytes % 16))
        return {
            "dtype": "bfloat16" if value.dtype == np.uint16 else value.dtype.name,
            "shape": value.shape,
            "place": place,
        }

    sides = [[[name, one(value)] for name, value in side.items()] for side in (inputs, outputs)]
    return {
        "method": method,
        "inputs": sides[0],
        "outputs": sides[1],
        **put("sample-{}.bin", bytes(contents)),
    }


def _json(value: Any) -> bytes:
    return json.dumps(_for_javascript(value), separators=(",", ":")).encode()


def _for_javascript(x: Any) -> Any:
    """JSON has no NaN or infinity, and a browser rounds large integers as it parses. They go as text."""
    if isinstance(x, dict):
        value = x.get("value")
        if isinstance(value, float) and not math.isfinite(value):
            return {"number": json.dumps(value)}
        if _is_large(value):
            return {"integer": str(value)}
        return {key: _for_javascript(part) for key, part in x.items()}
    if isinstance(x, list | tuple):
        return [_for_javascript(part) for part in x]
    if isinstance(x, DType):
        return x.name
    return str(x) if _is_large(x) else x


def _is_large(x: Any) -> bool:
    return isinstance(x, int) and abs(x) >= manifest.EXACT
