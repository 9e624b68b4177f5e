"""Compares a program with the model that it was exported from."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import etwgpu
from etwgpu.errors import Error, InputError
from etwgpu.runtime.program import Program
from etwgpu.testing import goldens, layers, variations
from etwgpu.testing.comparison import Check, Comparison, describe, judge, observed
from etwgpu.testing.layers import cloned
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

    The message names the first op that diverges. With `quantize`, the reference is the quantized model.

    Args:
        runs: Positional arguments, each like `example`, called in order on one loaded program and on
            one copy of the model. By default `example`, and then each dynamic size at its bounds and at
            awkward values.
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
    reference = _Reference(exported if tracing.get("quantize") else model, widen)
    with etwgpu.load(etwgpu.export(exported, **exporting).buffer, **(load or {})) as program:
        cases = _cases(program, None, example, kwargs, runs)
        tolerance = Tolerance(rtol, atol, max_error)
        found = _compare(reference, program, None, cases, tolerance, lambda items, _: items)
        if not found.ok:
            found.layers = reference.layers(exported, program, None, tolerance)
    found.require(allow_cpu)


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
    cases. The other arguments are those of `assert_matches_eager`.
    """
    from etwgpu import exporter

    reference, tolerance = _Reference(model, widen=True), Tolerance(rtol, atol, max_error)
    cases = _cases(program, method, example, kwargs, runs)
    reference.keeps = save_goldens is not None
    found = _compare(reference, program, method, cases, tolerance, progress)
    if (by_layer or not found.ok) and reference.calls:
        exported = exporter.trace(model, *reference.traced_call())
        found.layers = reference.layers(exported, program, method, tolerance)
    if save_goldens is not None:
        goldens.save(save_goldens, reference.goldens(method))
    return found


def save_goldens(
    path: goldens.Location,
    model: Any,
    runs: Iterable[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
) -> None:
    """Call a copy of `model` with each of `runs`, and keep the results for `assert_matches_goldens`."""
    reference = _Reference(model, widen=True)
    reference.keeps = True
    for run in runs:
        reference.run(_call(run, kwargs))
    if not reference.calls:
        raise InputError("runs is empty. Pass a list with the arguments of each call.")
    goldens.save(path, reference.goldens(method))


def _call(args: Any, kwargs: Mapping[str, Any] | None) -> Any:
    return tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {})


def _cases(
    program: Program, method: str | None, example: Any, kwargs: Any, runs: Any
) -> list[tuple[Any, bool]]:
    """Each call, and whether it is one that we made up."""
    if runs is not None:
        cases = [(_call(run, kwargs), False) for run in runs]
        if not cases:
            raise InputError("runs is empty, so nothing would be compared.")
        return cases
    call = _call(example, kwargs)
    return [
        (call, False),
        *((other, True) for other in variations.variations(program.method(method).signature, call)),
    ]


def _compare(
    reference: "_Reference",
    program: Program,
    method: str | None,
    cases: list[tuple[Any, bool]],
    tolerance: Tolerance,
    progress: Callable[[Sequence[Any], str], Iterable[Any]],
) -> Comparison:
    found = Comparison()
    program.reset()
    for call, invented in progress(cases, "Comparing"):
        try:
            expected = reference.run(call)
        except Exception:
            if invented:  # A range may hold sizes that the model itself refuses.
                continue
            raise
        name, ours = describe(len(reference.calls), call), cloned(call)
        try:
            actual = list(observed(program.method(method).run(*ours), ours).values())
        except InputError as error:
            if not invented:
                raise
            found.add(name, [Check(name, "the call", np.inf, str(error))], ())
            continue
        checks = judge(name, actual, expected, tolerance)
        if any(check.fault for check in checks) and tolerance.is_default:
            checks = judge(name, actual, reference.with_noise(expected), tolerance)
        if any(check.fault for check in checks) and found.ok:
            reference.failed = len(reference.calls)
        found.add(name, checks, program.stats.cpu_ops)
    return found


class _Reference:
    """A copy of the model, with the calls that it has had. `failed` counts those up to the first mismatch."""

    def __init__(self, model: Any, widen: bool) -> None:
        self.model = model.module() if isinstance(model, ExportedProgram) else model
        self.eager, self.widen = _copy(self.model), widen
        self.calls: list[Any] = []
        self.keeps, self.kept, self.failed = False, list[dict[str, Value]](), 1
        self.wide: Any = None
        self.wide_calls = 0

    def run(self, call: Any) -> dict[str, Value]:
        expected = _observe(self.eager, cloned(call))
        self.calls.append(call)
        if self.keeps:
            self.kept.append(expected := self.with_noise(expected))
        return expected

    def with_noise(self, expected: dict[str, Value]) -> dict[str, Value]:
        """The results of the last call, each with its distance from the same in float64."""
        if not self.widen or self.wide_calls == len(self.calls):
            return expected
        self.wide = self.wide or _copy(self.model, torch.float64)
        try:
            with _InFloat64():  # type: ignore[no-untyped-call]
                for call in self.calls[self.wide_calls :]:
                    exact = _observe(self.wide, pytree.tree_map_only(torch.Tensor, _double, cloned(call)))
        except Exception:  # Not every op has a float64 kernel.
            self.widen = False
            return expected
        self.wide_calls = len(self.calls)
        return {
            name: value._replace(noise=_noise(value, exact.get(name))) for name, value in expected.items()
        }

    def traced_call(self) -> Any:
        return self.calls[self.failed - 1]

    def layers(
        self, exported: ExportedProgram, program: Program, method: str | None, tolerance: Tolerance
    ) -> Any:
        program.reset()
        try:
            with torch.no_grad():
                return layers.errors(exported, program.method(method), self.calls[: self.failed], tolerance)
        except Error:  # Keeping every value can take more than the device has. The verdict stands without.
            return []
        finally:
            program.reset()

    def goldens(self, method: str | None) -> list[goldens.Case]:
        return [
            goldens.Case(method, call[0], call[1], expected) for call, expected in zip(self.calls, self.kept)
        ]


def _copy(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Calls change a model's buffers. Its parameters are shared, since they may be most of the memory."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return model
    shared = {} if dtype else {id(parameter): parameter for parameter in owner.parameters()}
    twin = copy.deepcopy(model, shared)
    if dtype:
        getattr(twin, "__self__", twin).to(dtype)
    return twin


def _observe(model: Any, call: Any) -> dict[str, Value]:
    with torch.no_grad():
        return observed(model(*call[0], **call[1]), call)


def _double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


class _InFloat64(TorchDispatchMode):
    """Widens the tensors that a function has captured or makes, and the dtypes that it asks for."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "assert_tensor_metadata" in func.__name__:
            return None
        args, kwargs = pytree.tree_map_only(torch.Tensor, _double, (args, kwargs or {}))
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _noise(value: Value, exact: Value | None) -> float:
    if exact is None or not value.dtype.count("float") or np.shape(exact.data) != value.data.shape:
        return 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(value.data - exact.data)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))
