"""Pickles of quantizers name their class here."""

from etwgpu.backend.quantization.pt2e import WgpuQuantizer

__all__ = ["WgpuQuantizer"]
