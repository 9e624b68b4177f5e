"""Checks that a model gives eager's results on the GPU."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

import etwgpu


def assert_matches_eager(
    model: Any,
    example: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    runs: Iterable[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    allow_cpu: bool = False,
    load: Mapping[str, Any] | None = None,
    **exporting: Any,
) -> None:
    """Export `model`, run it on the GPU, and raise AssertionError unless the results are eager's.

    Args:
        runs: Positional arguments, each like `example`, called in order on one loaded program and on
            one copy of the model. By default just `example`.
        rtol: With `atol`, the tolerance for floats. Integers and bools must be equal.
        allow_cpu: Accept ops that ran on the CPU.
        load: Arguments for `etwgpu.load`.
        **exporting: Arguments for `etwgpu.export`, such as `dynamic_shapes`.
    """
    eager = copy.deepcopy(model)
    file = etwgpu.export(model, example, kwargs, **exporting).buffer
    with etwgpu.load(file, **(load or {})) as program:
        for run in [example] if runs is None else runs:
            call = (tuple(run) if isinstance(run, list | tuple) else (run,), dict(kwargs or {}))
            ours, theirs = (pytree.tree_map_only(torch.Tensor, torch.clone, call) for _ in range(2))
            actual = program.run(*ours)
            with torch.no_grad():
                expected = eager(*theirs[0], **theirs[1])
            # The arguments are compared too, since the model may write to them.
            _assert_close(_leaves([actual, ours]), pytree.tree_leaves([expected, theirs]), rtol, atol)
            if program.stats.cpu_ops and not allow_cpu:
                raise AssertionError(f"These ops ran on the CPU: {', '.join(program.stats.cpu_ops)}")


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return pytree.tree_leaves(value)


def _assert_close(actual: list[Any], expected: list[Any], rtol: float | None, atol: float | None) -> None:
    if len(actual) != len(expected):
        raise AssertionError(f"The program has {len(actual)} results and arguments, eager {len(expected)}.")
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor | float):
            if ours != theirs:
                raise AssertionError(f"Result {number} is {ours!r}, but in eager {theirs!r}.")
            continue
        theirs = torch.as_tensor(theirs)
        inexact = theirs.is_floating_point() or theirs.is_complex()
        relative, absolute = _TOLERANCES.get(theirs.dtype, (1e-4, 1e-5))
        torch.testing.assert_close(
            torch.as_tensor(ours),
            theirs,
            rtol=(relative if rtol is None else rtol) * inexact,
            atol=(absolute if atol is None else atol) * inexact,
            equal_nan=True,
            msg=lambda text, number=number: f"Result {number}: {text}",  # type: ignore[misc]
        )


_TOLERANCES = {torch.float16: (2e-3, 1e-3), torch.bfloat16: (1.6e-2, 1e-2)}
