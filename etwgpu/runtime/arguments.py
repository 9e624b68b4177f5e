"""Pickles of results name their classes here."""

from etwgpu.runtime.methods.arguments import Fields, Record

__all__ = ["Fields", "Record"]
