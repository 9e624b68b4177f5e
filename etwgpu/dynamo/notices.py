"""Tells the user what runs in eager."""

import functools
import warnings


@functools.cache
def say_once(message: str) -> None:
    """Python would repeat a warning, since compiling changes the filters."""
    warnings.warn(f"etwgpu: {message}", stacklevel=2)
