"""ExecuTorch's backend suite: each operator case and torchvision model, wholly on the GPU."""

import functools
import importlib
import itertools
import pkgutil
import types
import unittest

import pytest
import torch
from executorch.backends.test.suite import operators

import etwgpu
from etwgpu.testing.comparison import leaves
from tests.conformance import common


class Runner:
    """Stands in for the suite's `test_runner` fixture, which passes a case that nothing delegated."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self, is_model):
        self.is_model, self.exported = is_model, 0

    def lower_and_run_model(self, model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        model, inputs = model.eval(), tuple(inputs)
        try:
            file = etwgpu.export(model, inputs, dynamic_shapes=dynamic_shapes)
        except etwgpu.ExportError:
            if common.executorch_exports(model, inputs, dynamic_shapes):
                raise
            return
        self.exported += 1
        tensors = [x for x in (*inputs, *model.parameters()) if isinstance(x, torch.Tensor)]
        doubles = any(x.dtype == torch.float64 for x in tensors)
        with etwgpu.load(file.buffer) as program, torch.no_grad():
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            ours, theirs = leaves(program(*copies)), leaves(model(*inputs))
            omissions = [f"{o.op}: {o.reason}" for o in program.method().signature.omissions]
            doubles |= any(x.dtype == torch.float64 for x in theirs)
            assert doubles or not (omissions or program.stats.cpu_ops), omissions
            try:
                for got, want in zip(ours, theirs, strict=True):
                    rtol, atol = (4e-3, 2e-3) if want.dtype == torch.float16 else (1e-3, 1e-4)
                    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError:
                # An untrained Inception has logits of 1e11, where eager's own rounding is far above atol.
                if not self.is_model or not etwgpu.testing.compare(model, program, runs=[inputs]).ok:
                    raise


@functools.cache
def cases():
    names = [f"operators.{module.name}" for module in pkgutil.iter_modules(operators.__path__)]
    found = {}
    for name in (*names, "models.test_torchvision"):
        module = importlib.import_module(f"executorch.backends.test.suite.{name}")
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
    return [(common.PASSED if runner.exported else common.UNEXPORTABLE, "")]


if __name__ == "__main__":
    common.main(__doc__, cases(), run, lambda name: name.partition(".")[0])
