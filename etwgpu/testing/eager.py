"""Compares a program with the model that it was exported from."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import etwgpu
from etwgpu.errors import Error, InputError
from etwgpu.runtime.program import Program
from etwgpu.testing import calls, goldens, layers
from etwgpu.testing.comparison import Check, Comparison, Layer, describe, judge, observed, sizes_of
from etwgpu.testing.layers import cloned
from etwgpu.testing.reference import Reference
from etwgpu.testing.tolerance import Tolerance, Value


def assert_matches_eager(
    model: Any,
    example: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    runs: Iterable[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    widen: bool = True,
    allow_cpu: bool = False,
    load: Mapping[str, Any] | None = None,
    **exporting: Any,
) -> None:
    """Export `model`, run it on the GPU, and raise AssertionError unless the results are eager's.

    One loaded program and one copy of the model get the same calls: at least two with different inputs,
    and then the first again. A warning names each made-up size or input that had to be left out. The
    message names the first op that diverges. With `quantize`, the reference is the quantized model.

    Args:
        runs: The calls, each like `example` or a mapping of arguments by name. By default `example`,
            other values of its shapes, and each dynamic size at its bounds and at awkward values.
        rtol: With `atol`, the tolerance of each float. Integers and bools must be equal.
        max_error: Judge floats by their relative L2 error instead.
        widen: Add eager's own distance from a run in float64 to the default tolerance.
        allow_cpu: Accept ops that ran on the CPU.
        load: Arguments for `etwgpu.load`.
        **exporting: Arguments for `etwgpu.export`, such as `dynamic_shapes`.
    """
    from etwgpu import exporter

    tracing = {name: exporting.pop(name) for name in exporter.TRACING if name in exporting}
    exported = exporter.trace(model, example, kwargs, **tracing)
    reference = Reference(exported if tracing.get("quantize") else model, widen=widen)
    with etwgpu.load(etwgpu.export(exported, **exporting).buffer, **(load or {})) as program:
        comparer = _Comparer(reference, program, None, Tolerance(rtol, atol, max_error))
        found = comparer.found
        if runs is None:
            steps = calls.around(calls.as_call(example, kwargs), program.method().signature, found.left_out)
        else:
            steps = calls.repeated(calls.from_runs(reference.model, runs, kwargs), found.left_out)
        comparer.run(steps)
        if not found.ok:
            found.layers = comparer.layers(exported)
    found.require(allow_cpu)
    if found.left_out:
        warnings.warn("assert_matches_eager left out " + "\n  and ".join(found.left_out), stacklevel=2)


def compare(
    model: Any,
    program: Program,
    example: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    runs: Iterable[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    by_layer: bool = False,
    save_goldens: goldens.Location | None = None,
    progress: Callable[[Sequence[Any], str], Iterable[Any]] = lambda items, _: items,
) -> Comparison:
    """Compare a loaded program with a model or an `ExportedProgram`. This resets the program's state.

    `by_layer` finds the error of each op even if all results match. `save_goldens` is a path for the
    cases. With `runs`, no other call is made. The other arguments are those of `assert_matches_eager`.
    """
    from etwgpu import exporter

    reference = Reference(model, keeps=save_goldens is not None)
    comparer = _Comparer(reference, program, method, Tolerance(rtol, atol, max_error))
    found = comparer.found
    if runs is None:
        steps = calls.around(calls.as_call(example, kwargs), program.method(method).signature, found.left_out)
    else:
        steps = calls.given(calls.from_runs(reference.model, runs, kwargs))
    comparer.run(progress(steps, "Comparing"))
    if by_layer or not found.ok:
        found.layers = comparer.layers(exporter.trace(model, *comparer.calls_to_trace[-1]))
    if save_goldens is not None:
        _save(save_goldens, reference, method)
    return found


def save_goldens(
    path: goldens.Location,
    model: Any,
    runs: Iterable[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
) -> None:
    """Call a copy of `model` with each of `runs`, and keep the results for `assert_matches_goldens`.

    A run is positional arguments, or a mapping of arguments by name. Every run also gets `kwargs`.
    """
    reference = Reference(model, keeps=True)
    for call in calls.from_runs(reference.model, runs, kwargs):
        reference.run(call)
    _save(path, reference, method)


def _save(path: goldens.Location, reference: Reference, method: str | None) -> None:
    cases = zip(reference.calls, reference.kept, strict=True)
    goldens.save(path, [goldens.Case(method, args, kwargs, expected) for (args, kwargs), expected in cases])


class _Comparer:
    """Gives a program and its reference the same calls, and collects what differs."""

    def __init__(self, reference: Reference, program: Program, method: str | None, tolerance: Tolerance):
        self.reference = reference
        self.program = program
        self.method = method
        self.tolerance = tolerance
        self.found = Comparison()
        self._first_wrong = 0

    @property
    def calls_to_trace(self) -> list[Any]:
        """The calls up to the first mismatch, or else the first call."""
        return self.reference.calls[: self._first_wrong + 1]

    def run(self, steps: Iterable[calls.Step]) -> None:
        self.program.reset()
        for step in steps:
            for made_up, call in step.choices:
                try:
                    expected = self.reference.run(call)
                except Exception as error:
                    if not made_up:
                        raise
                    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
                    self.found.left_out.append(f"{sizes_of(call)}, {made_up}: eager raised {reason}")
                else:
                    self._check(call, expected, made_up=bool(made_up))
                    break

    def _check(self, call: Any, expected: dict[str, Value], *, made_up: bool) -> None:
        name = describe(len(self.reference.calls), call)
        ours = cloned(call)
        try:
            actual = list(observed(self.program.method(self.method).run(*ours), ours).values())
        except InputError as error:
            if not made_up:
                raise
            checks = [Check(name, "the call", np.inf, str(error))]
        else:
            checks = judge(name, actual, expected, self.tolerance)
            if any(check.fault for check in checks) and self.tolerance.is_default:
                checks = judge(name, actual, self.reference.with_noise(expected), self.tolerance)
            if any(check.fault for check in checks) and self.found.ok:
                self._first_wrong = len(self.reference.calls) - 1
        self.found.add(name, checks, self.program.stats.cpu_ops)

    def layers(self, exported: ExportedProgram) -> list[Layer]:
        self.program.reset()
        try:
            with torch.no_grad():
                method = self.program.method(self.method)
                return layers.errors(exported, method, self.calls_to_trace, self.tolerance)
        except Error:  # Keeping every value can take more than the device has. The verdict stands without.
            return []
        finally:
            self.program.reset()
