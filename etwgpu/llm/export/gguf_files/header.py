"""The metadata and the tensors of a GGUF file.

`gguf`'s own reader takes many seconds over a vocabulary, and transformers' trusts the counts in a file.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from etwgpu.errors import FormatError
from etwgpu.ir.dtype import DType
from etwgpu.llm.export.blocks import Array
from etwgpu.llm.export.ggml import FORMATS, BlockFormat
from etwgpu.llm.export.stored import Stored

# Ten times what the largest vocabulary takes.
MAX_HEADER_BYTES = 1 << 27
_KNOWN: dict[str, DType | BlockFormat] = {"F32": DType.float32, "F16": DType.float16, "BF16": DType.bfloat16}
_KNOWN.update(FORMATS)
_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Stored]


def read(path: Path) -> Contents:
    data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    cursor = _Cursor(data.data[:MAX_HEADER_BYTES])
    if bytes(cursor.take(4)) != b"GGUF":
        raise FormatError(f"{path} is no GGUF file: it does not start with those four letters.")
    if (version := cursor.number("<I")) not in (2, 3):
        raise FormatError(f"{path} has version {version} of GGUF, but etwgpu reads 2 and 3, little-endian.")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {cursor.text(): cursor.value(cursor.number("<I")) for _ in range(key_count)}
    entries = [cursor.entry() for _ in range(tensor_count)]
    start = cursor.position + -cursor.position % metadata.get("general.alignment", 32)
    tensors = {entry.name: _stored(path, entry, data[start + entry.offset :]) for entry in entries}
    return Contents(metadata, tensors)


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: int
    offset: int


def _stored(path: Path, entry: _Entry, rest: Array) -> Stored:
    name = _NAMES.get(entry.format, f"number {entry.format}")
    if name not in _KNOWN:
        raise FormatError(
            f"{path} has {entry.name} in the block format {name}, but etwgpu reads only {', '.join(_KNOWN)}."
        )
    format = _KNOWN[name]
    if not math.prod(entry.shape) or (isinstance(format, BlockFormat) and entry.shape[-1] % format.weights):
        raise ValueError(f"{entry.name} has the shape {list(entry.shape)}")
    stored = Stored(entry.shape, format, lambda: rows.__getitem__)
    if stored.rows * stored.row_bytes > len(rest):
        raise ValueError(f"it ends before {entry.name} does")
    rows = rest[: stored.rows * stored.row_bytes].reshape(stored.rows, -1)
    return stored


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self.position = 0

    def take(self, nbytes: int) -> memoryview:
        self._require(nbytes)
        self.position += nbytes
        return self._data[self.position - nbytes : self.position]

    def number(self, code: str) -> int:
        number: int = struct.unpack(code, self.take(struct.calcsize(code)))[0]
        return number

    def count(self) -> int:
        """Of things that follow, each of at least a byte."""
        count = self.number("<Q")
        self._require(count)
        return count

    def text(self) -> str:
        return str(self.take(self.number("<Q")), "utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.number("<I"), self.count()
        if kind in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return [self.value(kind) for _ in range(count)]
        return self._numbers(kind, count)

    def entry(self) -> _Entry:
        name = self.text()
        if not 1 <= (rank := self.number("<I")) <= 4:
            raise ValueError(f"a tensor has {rank} dimensions")
        shape = tuple(reversed(self._numbers(GGUFValueType.UINT64, rank)))
        return _Entry(name, shape, self.number("<I"), self.number("<Q"))

    def _numbers(self, kind: int, count: int) -> list[Any]:
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def _require(self, nbytes: int) -> None:
        if self.position + nbytes > len(self._data):
            raise ValueError("its header does not end")
