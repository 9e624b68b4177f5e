"""The forms that a weight takes in the file. Each makes planes of some rows, and the nodes that read them."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from etwgpu.errors import ExportError
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Ref
from etwgpu.ir.graph_edits import NodeWriter
from etwgpu.llm.export import blocks, rounding
from etwgpu.llm.export.blocks import Array, Scheme
from etwgpu.llm.export.ggml import BlockFormat
from etwgpu.llm.export.stored import Stored

Planes = Sequence[Array | None]


class Encoding(abc.ABC):
    def __init__(self, name: str, stored: Stored) -> None:
        self.name = name
        self.stored = stored

    @abc.abstractmethod
    def encode(self, raw: Array) -> Planes:
        """From rows of the checkpoint's bytes. Each plane has a row for each."""

    @abc.abstractmethod
    def decode(self, writer: NodeWriter, planes: Mapping[int, Ref]) -> Ref:
        """The weight, in any dtype."""

    def _floats(self, raw: Array) -> Array:
        if self.stored.format is DType.bfloat16:
            values = np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        else:
            assert isinstance(self.stored.format, DType)
            values = raw.view(self.stored.format.numpy).astype(np.float32)
        if not np.isfinite(values).all():
            raise ExportError(f"The weight {self.name} holds NaN or infinity, so the checkpoint is damaged.")
        return values


class Plain(Encoding):
    """In the checkpoint's own dtype."""

    def encode(self, raw: Array) -> Planes:
        assert isinstance(self.stored.format, DType)
        return [raw.view(self.stored.format.numpy)]

    def decode(self, writer: NodeWriter, planes: Mapping[int, Ref]) -> Ref:
        return planes[0]


class Halved(Plain):
    def encode(self, raw: Array) -> Planes:
        values = self._floats(raw)
        if np.abs(values).max() > np.finfo(np.float16).max:
            raise ExportError(f"The weight {self.name} is too large for float16: use the precision f32.")
        return [torch.from_numpy(values).half().numpy()]


class _InBlocks(Encoding):
    scheme: Scheme

    def decode(self, writer: NodeWriter, planes: Mapping[int, Ref]) -> Ref:
        bits, zero, levels = self.scheme
        return writer.add(
            "etwgpu.dequantize_blocks.default",
            *map(planes.get, range(4)),
            bits,
            zero,
            [*levels] if levels else None,
        )


class Repacked(_InBlocks):
    """A checkpoint's own blocks, with the same codes and scales."""

    def __init__(self, name: str, stored: Stored, format: BlockFormat) -> None:
        super().__init__(name, stored)
        self.format = format
        self.scheme = format.scheme

    def encode(self, raw: Array) -> Planes:
        parsed = self.format.read(raw)
        if not np.isfinite(parsed.scales).all():
            raise ExportError(f"A scale of {self.name} is NaN or infinite, so the checkpoint is damaged.")
        return blocks.planes(parsed, self.scheme.bits)


class Searched(_InBlocks):
    def __init__(self, name: str, stored: Stored, bits: int) -> None:
        super().__init__(name, stored)
        self.scheme = Scheme(bits)

    def encode(self, raw: Array) -> Planes:
        return blocks.planes(rounding.searched(self._floats(raw), self.scheme.bits), self.scheme.bits)


class Bytes(_InBlocks):
    """Int8, with a scale for each row."""

    scheme = Scheme(8)

    def encode(self, raw: Array) -> Planes:
        codes, scales = rounding.symmetric(self._floats(raw), self.stored.columns, 127, np.float32)
        return [codes, None, scales[..., None], None]


class SignedNibbles(Encoding):
    """torchao's int4, which can meet int8 activations in integer products."""

    def encode(self, raw: Array) -> Planes:
        codes, scales = rounding.symmetric(self._floats(raw), rounding.GROUP, 7, np.float16)
        pairs = (codes + 8).view(np.uint8)
        return [pairs[:, ::2] | pairs[:, 1::2] << 4, scales]

    def decode(self, writer: NodeWriter, planes: Mapping[int, Ref]) -> Ref:
        packed, scales = planes.values()
        codes = writer.add("etwgpu.unpack_int4.default", packed, [*self.stored.shape])
        return writer.add("torchao.dequantize_affine.default", codes, [1, rounding.GROUP], scales)
