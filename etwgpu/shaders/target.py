"""Pickles of programs name `Target` here."""

from etwgpu.plan.target import Target

__all__ = ["Target"]
