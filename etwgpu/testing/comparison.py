"""The outcome of a comparison."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from etwgpu.runtime.methods.arguments import is_torch
from etwgpu.testing import report
from etwgpu.testing.tolerance import Tolerance, Value, relative_error


@dataclass(frozen=True)
class Check:
    """One result of one call. `error` is relative, in the L2 norm, and `fault` is empty if it passed."""

    case: str
    result: str
    error: float
    fault: str


@dataclass(frozen=True)
class Layer:
    """One op of the eager model, and the error that its result has on the GPU."""

    op: str
    module: str
    source: str
    error: float
    limit: float

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        source = f" ({self.source})" if self.source else ""
        return self.op + module + source


@dataclass
class Comparison:
    """`layers` are those of the first case that failed, or else of the first case.

    `left_out` names each size or input that was made up and then not compared, with the reason.
    """

    checks: list[Check] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    cpu_ops: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(check.fault for check in self.checks)

    @property
    def culprit(self) -> Layer | None:
        """The first op that diverges, if a result is wrong."""
        return None if self.ok else next((layer for layer in self.layers if layer.error > layer.limit), None)

    def add(self, case: str, checks: Sequence[Check], cpu_ops: Sequence[str]) -> None:
        self.checks += checks or [Check(case, "no result", 0.0, "")]
        self.cpu_ops = list(dict.fromkeys([*self.cpu_ops, *cpu_ops]))

    def save_report(self, path: str | os.PathLike[str], title: str = "Comparison") -> None:
        """Write one HTML file that needs no other."""
        report.save(self, path, title)

    def require(self, allow_cpu: bool) -> None:
        if not self.ok:
            raise AssertionError(str(self))
        if self.cpu_ops and not allow_cpu:
            raise AssertionError(f"These ops ran on the CPU: {', '.join(self.cpu_ops)}")

    def __str__(self) -> str:
        wrong = [check for check in self.checks if check.fault]
        cases = len({check.case for check in self.checks})
        largest = max((check.error for check in self.checks), default=0)
        verdict = (
            f"{len({check.case for check in wrong})} of {cases} cases differ"
            if wrong
            else f"All {cases} cases match"
        )
        lines = [f"{verdict}. The largest relative error is {largest:.2g}."]
        lines += [f"  {check.case}, {check.result}: {check.fault}" for check in wrong[:8]]
        if len(wrong) > 8:
            lines.append(f"  and {len(wrong) - 8} more")
        if culprit := self.culprit:
            lines.append(f"The first op that diverges is {culprit}, with an error of {culprit.error:.2g}.")
        elif wrong and self.layers:
            lines.append("No op diverges when the result of each is kept, which turns most fusion off.")
        if self.cpu_ops:
            lines.append(f"On the CPU: {', '.join(self.cpu_ops)}")
        lines += [f"Left out {case}" for case in self.left_out]
        return "\n".join(lines)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. A class that is registered with torch's pytree counts as a container."""
    if isinstance(tree, Mapping | list | tuple):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_leaves(part, f"{name}.{key}" if name else str(key))
    elif is_torch(tree) or isinstance(tree, np.ndarray | np.generic | int | float | complex | str | None):
        yield name, tree
    else:
        from torch.utils import _pytree as pytree

        yield from ((f"{name}.{i}", leaf) for i, leaf in enumerate(pytree.tree_leaves(tree)))


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]


def as_value(leaf: Any) -> Value:
    """A copy, since a later call may change the original."""
    if is_torch(leaf):
        dtype = str(leaf.dtype).removeprefix("torch.")
        return Value((leaf.float() if dtype == "bfloat16" else leaf).numpy(force=True).copy(), dtype)
    return (
        Value(np.array(leaf), leaf.dtype.name) if isinstance(leaf, np.ndarray | np.generic) else Value(leaf)
    )


def observed(result: Any, call: Any) -> dict[str, Value]:
    """What a call leaves behind: its results, and its arguments, since the model may write to them."""
    found = [(f"result {name}".strip(), leaf) for name, leaf in named_leaves(result)]
    found += [(f"argument {name}", leaf) for part in call for name, leaf in named_leaves(part)]
    return {name: as_value(leaf) for name, leaf in found}


def judge(
    case: str, actual: Sequence[Value], expected: Mapping[str, Value], tolerance: Tolerance
) -> list[Check]:
    if len(actual) != len(expected):
        fault = f"there are {len(actual)} results and arguments, but there should be {len(expected)}"
        return [Check(case, "all", np.inf, fault)]
    checks = []
    for ours, (name, theirs) in zip(actual, expected.items()):
        fault = tolerance.fault(ours, theirs)
        if fault or name.startswith("result"):
            error = (
                relative_error(ours.data, theirs.data) if ours.dtype and theirs.dtype else float(bool(fault))
            )
            checks.append(Check(case, name, error, fault))
    return checks


def describe(number: int, call: Any) -> str:
    """A case's name, like `case 2 (3x16, 5)`."""
    return f"case {number} {sizes_of(call)}"


def sizes_of(call: Any) -> str:
    parts = [
        "x".join(map(str, x.shape)) or "scalar" if hasattr(x, "shape") else repr(x) for x in leaves(call)
    ]
    if len(parts) > 4:
        parts[4:] = ["..."]
    return f"({', '.join(parts)})"
