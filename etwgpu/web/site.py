"""Writes the files of a site."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import SEED_KEY, Graph
from etwgpu.plan.codec import Json
from etwgpu.plan.plan import Options
from etwgpu.runtime.methods.from_pte import steps_of
from etwgpu.serialization import model
from etwgpu.serialization.pte import Source
from etwgpu.web import libraries, manifest
from etwgpu.web.folder import MANIFEST, Folder

# Below the limit on a file's size at the usual static hosts.
SHARD_BYTES = 24 << 20

Progress = Callable[[Sequence[Any], str], Iterable[Any]]
Graphs = list[tuple[Graph, Options]]


def write(
    source: Source,
    folder: Path,
    *,
    title: str = "Model",
    data: Source | Sequence[Source] | None = None,
    sample: tuple[str, Mapping[str, Any], Mapping[str, Any]] | None = None,
    targets: Iterable[str] = manifest.TARGETS,
    progress: Progress = lambda items, _: items,
    note: Callable[[str], None] = lambda line: None,
) -> list[str]:
    """Returns the names of the files. `sample` is a method, with its inputs and outputs by name."""
    output = Folder(folder)
    file = model.read(source, data)
    graphs: Graphs = []
    planned = steps_of(file)
    manifest.refuse_host_work(planned)
    methods = {name: manifest.describe(file.methods[name], planned[name], graphs) for name in planned}
    top = {"title": title, **_model(output, file, methods, graphs, progress(list(targets), "Planning"))}
    if sample:
        top["sample"] = _sample(*sample, output.put_hashed)
        top["sample"]["half"] = any(graph.precision == "f16" for graph, _ in graphs)
    return _finish(output, top, _files("static"), note)


def write_chat(
    source: Source,
    folder: Path,
    steps: Mapping[str, Graph],
    settings: Json,
    tokenizer: bytes,
    *,
    title: str = "Model",
    targets: Iterable[str] = manifest.TARGETS,
    progress: Progress = lambda items, _: items,
    note: Callable[[str], None] = lambda line: None,
) -> list[str]:
    """Each of `steps` is a graph over the weights of `source`, and becomes a method."""
    output = Folder(folder)
    modules = libraries.modules()
    graphs: Graphs = []
    methods = {name: manifest.describe_graph(graph, graphs) for name, graph in steps.items()}
    top = _model(output, model.read(source), methods, graphs, progress(list(targets), "Planning"))
    files = {name: output.put_hashed(name + "-{}.js", text) for name, text in modules.items()}
    files["vocabulary"] = output.put_hashed("vocabulary-{}.json", tokenizer)
    top |= {"title": title, "chat": settings, "files": files}
    return _finish(output, top, _files("static") | _files("chat"), note)


def _model(
    output: Folder, file: model.Model, methods: Mapping[str, Json], graphs: Graphs, targets: Iterable[str]
) -> Json:
    """Writes the plans and the weights, and gives their part of the manifest."""
    file.named[SEED_KEY] = memoryview(bytes(8))
    made = {name: manifest.plans(graphs, file.data, manifest.TARGETS[name]) for name in targets}
    keys = [key for plans, _ in made.values() for plan in plans for key in _keys(plan)]
    keys += [stored.get("key") for method in methods.values() for _, stored in method["stored"]]
    places: dict[str, list[int]] = {}
    parts = ((key, file.data(key)) for key in dict.fromkeys(keys) if key)
    shards = [output.put_hashed("weights-{}.bin", shard) for shard in _shards(parts, places)]
    variants = [
        {"name": name, **needs, **output.put_hashed("plans-{}.json", _json(plans))}
        for name, (plans, needs) in made.items()
    ]
    return {
        "version": manifest.VERSION,
        "methods": list(methods.items()),
        "plans": variants,
        "shards": shards,
        "places": list(places.items()),
        "seed": SEED_KEY,
    }


def _keys(plan: Json) -> list[str]:
    """In the order in which the setup packs them, so that the player can free each as the next arrives."""
    first = [plan["buffers"][n] for step in plan["setup"] for n in step["buffers"]]
    return [buffer["key"] for buffer in (*first, *plan["buffers"]) if buffer["kind"] != "derived"]


def _files(folder: str) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in resources.files(__package__).joinpath(folder).iterdir()}


def _finish(output: Folder, top: Json, files: Mapping[str, bytes], note: Callable[[str], None]) -> list[str]:
    for name, contents in files.items():
        output.put(name, contents)
    output.put(MANIFEST, _json(top))
    output.finish()
    if output.kept:
        names = ", ".join(output.kept)
        note(f"These are not as etwgpu wrote them, so they stay. Delete one to get ours: {names}")
    return output.written


def _shards(parts: Iterable[tuple[str, memoryview]], places: dict[str, list[int]]) -> Iterator[bytes]:
    """The parts end to end, each at a multiple of 16 bytes. `places` gains their offsets and lengths."""
    shard = bytearray()
    offset = 0
    for key, part in parts:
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
