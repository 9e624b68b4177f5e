"""Chooses a form for each weight of a recorded graph, and streams the weights into the file."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from etwgpu.errors import FormatError
from etwgpu.ir.dtype import FLOATS, DType
from etwgpu.ir.graph import Graph, Node, Ref, TensorType, WeightSpec
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm.export import encodings, rounding
from etwgpu.llm.export.blocks import Array
from etwgpu.llm.export.encodings import Encoding, Planes
from etwgpu.llm.export.ggml import BlockFormat
from etwgpu.llm.export.stored import Reader, Stored, flipped
from etwgpu.llm.export.uses import Uses

THREADS = min(os.cpu_count() or 1, 16)
# The weights that a thread takes at a time. Few suit a core's cache, but make many threads wait for the GIL.
CHUNK = max(THREADS, 8) << 16


class Weights:
    """The weights of one file, which its graphs share."""

    def __init__(
        self, stored: Mapping[str, Stored], source: str, quantize: str | None, vocabulary: int
    ) -> None:
        self._stored = stored
        self._source = source
        self._quantize = quantize
        self._vocabulary = vocabulary
        self._encodings: dict[str, Encoding] = {}

    def bind(self, graph: Graph, known: Mapping[str, bytes]) -> Graph:
        """Makes the graph read each weight in its form. The constants that are `known` stay as they are."""
        uses = Uses(graph)
        writer = NodeWriter(graph)
        constants = []
        for spec in graph.constants:
            if spec.key in known:
                constants.append(spec)
                continue
            if spec.key not in self._encodings:
                self._encodings[spec.key] = self._choose(spec, uses, graph.precision)
            constants += _decode(self._encodings[spec.key], spec, writer)
        integers = {
            Ref(spec.id)
            for spec in graph.constants
            if isinstance(self._encodings.get(spec.key), encodings.SignedNibbles)
        }
        for node in graph.nodes:
            writer.nodes.append(_with_integer_input(node, integers, writer))
        return replace(graph, constants=constants, nodes=writer.nodes)

    def write(self, file: BinaryIO, offsets: Mapping[str, int]) -> None:
        total = sum(each.stored.rows * each.stored.row_bytes for each in self._encodings.values())
        bar = tqdm(desc="Weights", total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None)
        with bar, ThreadPoolExecutor(THREADS, "etwgpu-export") as pool:
            for encoding, rows, planes in self._chunks(pool):
                for number, plane in enumerate(planes):
                    if plane is not None:
                        file.seek(offsets[_key(encoding, number)] + int(rows[0]) * plane[0].nbytes)
                        file.write(np.ascontiguousarray(plane).data)
                bar.update(len(rows) * encoding.stored.row_bytes)

    def _chunks(self, pool: ThreadPoolExecutor) -> Iterator[tuple[Encoding, Array, Planes]]:
        def encode(encoding: Encoding, read: Reader, rows: Array) -> tuple[Encoding, Array, Planes]:
            return encoding, rows, encoding.encode(read(rows))

        # Once glibc has freed a block this large, it stops giving each chunk's arrays back to the system.
        # Their page faults would take as long as the arithmetic.
        np.empty(30 << 20, np.uint8)
        working: deque[Future[tuple[Encoding, Array, Planes]]] = deque()
        for encoding in self._encodings.values():
            stored = encoding.stored
            read = stored.open()
            step = max(CHUNK // stored.columns, 1)
            for first in range(0, stored.rows, step):
                working.append(
                    pool.submit(encode, encoding, read, np.arange(first, min(first + step, stored.rows)))
                )
                if len(working) > 2 * THREADS:
                    yield working.popleft().result()
        while working:
            yield working.popleft().result()

    def _choose(self, spec: WeightSpec, uses: Uses, precision: str) -> Encoding:
        name = spec.key
        if name not in self._stored:
            raise FormatError(f"{self._source} lacks the weight {name}.")
        stored = self._stored[name]
        if stored.model_shape != spec.type.shape:
            raise FormatError(
                f"{self._source} has {name} as {list(stored.model_shape)}, "
                f"but its config needs {list(spec.type.shape)}."
            )
        if isinstance(stored.format, BlockFormat):
            return encodings.Repacked(name, stored, stored.format)
        dim = uses.summed_dim(spec.id) if len(stored.shape) > 1 and stored.format in FLOATS else None
        if dim is None or uses.routes(spec.id):
            return encodings.Plain(name, stored)
        if self._quantize and stored.model_shape[dim] % rounding.GROUP == 0:
            return self._quantized(name, stored if (dim == -2) == stored.transposed else flipped(stored))
        return encodings.Halved(name, stored) if precision == "f16" else encodings.Plain(name, stored)

    def _quantized(self, name: str, stored: Stored) -> Encoding:
        if self._quantize == "int8-weights":
            return encodings.Bytes(name, stored)
        if self._quantize == "8da4w" and len(stored.shape) == 2:
            return encodings.SignedNibbles(name, stored)
        return encodings.Searched(name, stored, _bits(stored, self._vocabulary))


def _bits(stored: Stored, vocabulary: int) -> int:
    """More go to the embedding and the output layer, and to matrices that make few outputs of many inputs.

    Those are small, and are keys and values that several heads share, or other bottlenecks.
    """
    outputs = stored.shape[-2]
    if outputs >= vocabulary:
        return 6
    return 6 if len(stored.shape) == 2 and 3 * outputs <= stored.columns and outputs <= 1024 else 4


def _key(encoding: Encoding, plane: int) -> str:
    return f"{encoding.name}/{plane}"


def _decode(encoding: Encoding, spec: WeightSpec, writer: NodeWriter) -> list[WeightSpec]:
    """Adds the nodes that define the value of `spec`, and gives the constants that they read."""
    stored = encoding.stored
    constants = {}
    for number, plane in enumerate(encoding.encode(np.zeros((1, stored.row_bytes), np.uint8))):
        if plane is not None:
            kind = TensorType(DType[plane.dtype.name], (*stored.shape[:-1], *plane.shape[1:]))
            if type(encoding) is encodings.Plain and isinstance(stored.format, DType):
                kind = TensorType(stored.format, stored.shape)
            constants[number] = WeightSpec(next(writer.ids), _key(encoding, number), kind)
    value = encoding.decode(writer, {number: Ref(constant.id) for number, constant in constants.items()})
    if stored.transposed:
        value = writer.add("aten.transpose_copy.int", value, -1, -2)
    writer.nodes.append(Node("aten._to_copy.default", (value,), {"dtype": spec.type.dtype}, (spec.id,)))
    return list(constants.values())


def _with_integer_input(node: Node, weights: Collection[Ref], writer: NodeWriter) -> Node:
    """If it is a linear layer of one of these weights, its input is rounded to 8 bits, row by row."""
    if node.op != "aten.linear.default" or node.args[1] not in weights:
        return node
    rounded = writer.add("etwgpu.round_rows.default", node.args[0])
    return replace(node, args=(rounded, *node.args[1:]))
