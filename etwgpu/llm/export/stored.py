"""A checkpoint's tensor, whose rows can be read a few at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch

from etwgpu.errors import FormatError
from etwgpu.ir.dtype import DType
from etwgpu.llm.export.blocks import Array
from etwgpu.llm.export.ggml import FORMATS, BlockFormat

# Gives the bytes of the rows with these numbers.
Reader: TypeAlias = Callable[[Array], Array]
# From some of a checkpoint's tensors to some of a model's, each by name.
Conversion: TypeAlias = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]

# Wide enough that any shuffle of the columns shows.
_PROBE_COLUMNS = 12
_COMPARED_BYTES = 4 << 20


@dataclass(frozen=True)
class Stored:
    """Its rows lie along the last dimension. With `transposed`, the model has the last two swapped."""

    shape: tuple[int, ...]
    format: DType | BlockFormat
    open: Callable[[], Reader]
    transposed: bool = False

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        if isinstance(self.format, DType):
            return self.columns * self.format.itemsize
        return self.columns // self.format.weights * self.format.nbytes

    @property
    def model_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def dtype(self) -> torch.dtype:
        """Of `whole`."""
        dtype: torch.dtype = getattr(torch, self.format.name if isinstance(self.format, DType) else "float32")
        return dtype

    def whole(self) -> torch.Tensor:
        raw = self.open()(np.arange(self.rows))
        if isinstance(self.format, BlockFormat):
            import gguf

            (name,) = (name for name, known in FORMATS.items() if known is self.format)
            raw = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
        return torch.from_numpy(raw).view(self.dtype).reshape(self.shape)


def are_equal(a: Stored, b: Stored) -> bool:
    if a is b or (a.shape, a.format) != (b.shape, b.format):
        return a is b
    read_a, read_b = a.open(), b.open()
    pieces = np.array_split(np.arange(a.rows), a.rows * a.row_bytes // _COMPARED_BYTES + 1)
    return all(np.array_equal(read_a(rows), read_b(rows)) for rows in pieces)


def of_tensor(tensor: torch.Tensor, name: str) -> Stored:
    return _lazy(tensor, name, lambda: tensor)


def _lazy(like: torch.Tensor, name: str, make: Callable[[], torch.Tensor]) -> Stored:
    dtype = str(like.dtype).removeprefix("torch.")
    if dtype not in DType.__members__ or like.dtype in (torch.float64, torch.complex128):
        raise FormatError(f"The tensor {name} is in {dtype}, which etwgpu cannot read.")

    def open() -> Reader:
        columns = like.shape[-1] if like.dim() else 1
        reader: Reader = make().contiguous().view(-1, columns).view(torch.uint8).numpy().__getitem__
        return reader

    return Stored(tuple(like.shape), DType[dtype], open)


def flipped(stored: Stored) -> Stored:
    """The same plain tensor, with rows along the other of its last two dimensions."""
    like = torch.empty(stored.shape, dtype=stored.dtype, device="meta").mT
    return replace(_lazy(like, "", lambda: stored.whole().mT), transposed=not stored.transposed)


def converted(sources: Mapping[str, Stored], convert: Conversion) -> dict[str, Stored]:
    """If `convert` only moves rows, as in joining experts, they keep their format and are read as needed."""
    if moved := _moved_rows(sources, convert):
        return moved
    dtype = max((source.dtype for source in sources.values()), key=lambda each: each.itemsize)
    shapes = convert({name: torch.empty(x.shape, dtype=dtype, device="meta") for name, x in sources.items()})

    def lazy(target: str) -> Stored:
        return _lazy(
            shapes[target],
            target,
            lambda: convert({n: x.whole().to(dtype) for n, x in sources.items()})[target],
        )

    return {target: lazy(target) for target in shapes}


def _moved_rows(sources: Mapping[str, Stored], convert: Conversion) -> dict[str, Stored] | None:
    """Tries `convert` on narrow tensors that number their elements. Squares give arithmetic away."""
    parts = list(sources.values())
    if len({(part.columns, id(part.format)) for part in parts}) > 1 or any(len(p.shape) < 2 for p in parts):
        return None
    numbers = torch.arange(sum(part.rows for part in parts) * _PROBE_COLUMNS, dtype=torch.float64)
    rows = numbers.square().view(-1, _PROBE_COLUMNS)
    pieces = rows.split([part.rows for part in parts])
    probes = {
        name: piece.view(*x.shape[:-1], -1).clone() for (name, x), piece in zip(sources.items(), pieces)
    }
    try:
        results = convert(probes)
    except (RuntimeError, ValueError, IndexError):
        return None
    moved = {}
    for target, result in results.items():
        order = (result[..., 0].double().sqrt() / _PROBE_COLUMNS).nan_to_num().round().long()
        if result.shape[-1] != _PROBE_COLUMNS or not rows[order.clamp(0, len(rows) - 1)].equal(result):
            return None
        moved[target] = _gathered(parts, order.int().numpy())
    return moved


def _gathered(parts: Sequence[Stored], order: Array) -> Stored:
    starts = np.cumsum([0, *(part.rows for part in parts)])

    def open() -> Reader:
        readers = [part.open() for part in parts]

        def read(numbers: Array) -> Array:
            wanted = order.ravel()[numbers]
            owners = np.searchsorted(starts, wanted, side="right") - 1
            rows = np.empty((len(wanted), parts[0].row_bytes), np.uint8)
            for owner in np.unique(owners):
                rows[owners == owner] = readers[owner](wanted[owners == owner] - starts[owner])
            return rows

        return read

    return Stored((*order.shape, parts[0].columns), parts[0].format, open)
