"""ExecuTorch's backend suite: each operator case and torchvision model, wholly on the GPU."""

import copy
import functools
import importlib
import importlib.util
import itertools
import pkgutil
import sys
import types
import unittest

import pytest
import torch

import etwgpu
from etwgpu.testing.comparison import leaves
from etwgpu.testing.layers import cloned
from tests.conformance import common

PACKAGE = "executorch.backends.test.suite"


class Runner:
    """Stands in for the suite's `test_runner` fixture, which passes a case that nothing delegated."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self, is_model):
        self.is_model = is_model
        self.verdicts = []

    def lower_and_run_model(self, model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        model, inputs = model.eval(), tuple(inputs)
        try:
            file = etwgpu.export(model, cloned(inputs), dynamic_shapes=dynamic_shapes)
        except etwgpu.ExportError as error:
            if not common.fails_upstream(error, model, inputs, dynamic_shapes):
                raise
            self.verdicts.append((common.UNEXPORTABLE, common.brief(error)[:120]))
            return
        with etwgpu.load(file.buffer) as program, torch.no_grad():
            trial = copy.deepcopy(model)
            calls = common.sequence(inputs, lambda call: trial(*call))
            try:
                self.compare(copy.deepcopy(model), program, calls)
            except Mismatch:
                # An untrained Inception has logits of 1e11, where eager's own rounding is far above atol.
                if not self.is_model or not etwgpu.testing.compare(model, program, runs=calls).ok:
                    raise
        self.verdicts.append(common.passed(calls))

    def compare(self, model, program, calls):
        omissions = [f"{o.op}: {o.reason}" for o in program.method().signature.omissions]
        for number, call in enumerate(calls, 1):
            ours, theirs = leaves(program(*cloned(call))), leaves(model(*cloned(call)))
            tensors = [x for x in (*call, *model.parameters(), *theirs) if isinstance(x, torch.Tensor)]
            doubles = any(x.dtype == torch.float64 for x in tensors)
            assert doubles or not (omissions or program.stats.cpu_ops), omissions
            for got, want in zip(ours, theirs, strict=True):
                rtol, atol = (4e-3, 2e-3) if want.dtype == torch.float16 else (1e-3, 1e-4)
                try:
                    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
                except AssertionError as error:
                    raise Mismatch(f"call {number}: {error}") from None


class Mismatch(Exception):
    pass


def _without_their_runner():
    """Makes the cases importable alone. The package would load every backend and the native runtime."""
    if PACKAGE not in sys.modules:
        package = importlib.util.module_from_spec(importlib.util.find_spec(PACKAGE))
        package.dtype_to_str = str
        flow = types.ModuleType(f"{PACKAGE}.flow")
        flow.TestFlow = object
        sys.modules.update({PACKAGE: package, flow.__name__: flow})


@functools.cache
def cases():
    _without_their_runner()
    operators = importlib.import_module(f"{PACKAGE}.operators")
    modules = [f"operators.{module.name}" for module in pkgutil.iter_modules(operators.__path__)]
    found = {}
    # The models take longest, so they start first.
    for name in ("models.test_torchvision", *modules):
        try:
            module = importlib.import_module(f"{PACKAGE}.{name}")
        except ImportError:
            # One failing case, so that -k can still run the others.
            found[name] = lambda runner, name=name: importlib.import_module(f"{PACKAGE}.{name}")
            continue
        for title, test in vars(module).items():
            if title.startswith("test_") and callable(test):
                marks = [mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
                for values in itertools.product(*(values for _, values in marks)):
                    given = dict(zip((key for key, _ in marks), values))
                    found[f"{name}.{title}{list(values) or ''}"] = functools.partial(test, **given)
    return found


def run(name):
    runner = Runner(name.startswith("models."))
    try:
        cases()[name](runner)
    except (unittest.SkipTest, pytest.skip.Exception) as reason:
        return [("skipped by the suite", str(reason))]
    return runner.verdicts or [(common.WRONG, "it ran no model")]


SUITE = common.Suite(cases, run, lambda name: name.partition(".")[0])

if __name__ == "__main__":
    common.main(__doc__, SUITE)
