"""The sequence of calls that a comparison makes. A call is a pair of `args` and `kwargs`."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from etwgpu.errors import InputError
from etwgpu.ir.signature import Signature
from etwgpu.runtime.methods.hugging_face import is_batch
from etwgpu.testing import other_values, variations
from etwgpu.testing.comparison import sizes_of


@dataclass(frozen=True)
class Step:
    """One call to make. Of `choices`, the first that eager accepts is taken.

    Each comes with how it was made up, which is nothing for a call of the user's own.
    """

    choices: list[tuple[str, Any]]


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> Any:
    if is_batch(args):
        return (), {**args, **(kwargs or {})}
    return tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {})


def from_runs(model: Any, runs: Iterable[Any], kwargs: Mapping[str, Any] | None) -> list[Any]:
    """A run is positional arguments, or a mapping of the model's parameter names. All share `kwargs`."""
    calls = [
        ((), {**(kwargs or {}), **run}) if _by_keyword(model, run, kwargs) else as_call(run, kwargs)
        for run in runs
    ]
    if not calls:
        raise InputError("runs is empty, so nothing would be compared. List the arguments of each call.")
    return calls


def _by_keyword(model: Any, run: Any, kwargs: Mapping[str, Any] | None) -> bool:
    """A mapping that does not name the model's parameters is its one argument."""
    if not isinstance(run, Mapping):
        return False
    try:
        signature = inspect.signature(getattr(model, "forward", model))
        signature.bind(**{**(kwargs or {}), **run})
    except (TypeError, ValueError):
        return False
    parameters = signature.parameters
    takes_no_position = all(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters.values())
    return takes_no_position or any(name in parameters for name in run)


def given(calls: list[Any]) -> list[Step]:
    return [Step([("", call)]) for call in calls]


def repeated(calls: list[Any], left_out: list[str]) -> list[Step]:
    """The calls, other values if they are all alike, and the first again.

    What a program keeps by mistake from one call shows only in a later one.
    """
    first = calls[0]
    steps = given(calls)
    if all(other_values.same(first, call) for call in calls[1:]):
        if choices := list(other_values.candidates(first)):
            steps.append(Step(choices))
        else:
            left_out.append(f"{sizes_of(first)} with other values: the call has no elements to change")
    return [*steps, Step([("the first call's values again", first)])]


def around(example: Any, signature: Signature, left_out: list[str]) -> list[Step]:
    """The example, other values, other sizes, and the example again."""
    *start, again = repeated([example], left_out)
    resized = variations.variations(signature, example, left_out)
    return [*start, *(Step([("a made-up size", call)]) for call in resized), again]
