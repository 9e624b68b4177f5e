"""transformers' classes of arguments and results. None of this imports it unless the caller has."""

import importlib
import re
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from etwgpu.errors import InputError

# A file names the class of a result, but must not have just any module imported.
_HOMES = re.compile(r"transformers\.(modeling_outputs|models\.\w+\.modeling_\w+)")


def is_batch(value: Any) -> bool:
    """Whether it came from a tokenizer or a processor."""
    return isinstance(value, Mapping) and any(
        kind.__name__ in ("BatchEncoding", "BatchFeature") for kind in type(value).__mro__
    )


def arrays_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Its entries, with lists as arrays. A single text becomes a batch of one."""
    arrays = dict(batch)
    ids = batch.get("input_ids")
    is_single = isinstance(ids, list) and not any(isinstance(row, list) for row in ids[:1])
    for name, value in batch.items():
        if isinstance(value, list):
            try:
                arrays[name] = np.array(value, ndmin=2 if is_single else 1)
            except ValueError:
                raise InputError(
                    f"{name}: its rows differ in length. Pass padding=True to make it."
                ) from None
    return arrays


def output_class(name: str) -> Any:
    """The `ModelOutput` of that name, like "module:Class", or None."""
    return _output_class(name) if name and "transformers" in sys.modules else None


@cache
def _output_class(name: str) -> Any:
    home, _, own = name.partition(":")
    try:
        module = importlib.import_module(home) if _HOMES.fullmatch(home) else sys.modules.get(home)
        base = importlib.import_module("transformers.utils").ModelOutput
    except ImportError:
        return None
    found = vars(module).get(own) if module else None
    return found if isinstance(found, type) and issubclass(found, base) else None
