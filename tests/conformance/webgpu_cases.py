"""ExecuTorch's WebGPU op cases at their own tolerances: as stock files, and through our partitioner."""

import copy
import functools

import numpy as np
import torch
from executorch.backends.webgpu.test.op_tests import generate_op_tests as upstream

import etwgpu
from etwgpu.testing.comparison import leaves
from etwgpu.testing.layers import cloned
from tests.conformance import common


@functools.cache
def cases():
    suites = upstream.op_test_registry.items()
    return {
        f"{op} {case.name or n}": (suite, case) for op, suite in suites for n, case in enumerate(suite.cases)
    }


def golden(suite, case, module, inputs):
    """The reference that their generator picks. Some ops' eager functions are stubs."""
    with torch.no_grad():
        if case.golden_fn is not None:
            results = case.golden_fn(module, inputs)
        elif suite.golden_dtype == "float64":
            wide = [x.double() if x.is_floating_point() else x for x in inputs]
            results = copy.deepcopy(module).double()(*wide)
        else:
            results = module(*inputs)
    return [(x.float() if x.is_floating_point() else x).numpy() for x in leaves(results)]


def assert_within(result, expected, rtol, atol):
    got = np.asarray(result).astype(expected.dtype)
    assert got.shape == expected.shape, (got.shape, expected.shape)
    right = got == expected
    if expected.dtype == np.float32:
        # As in their driver, an element passes if it is within either tolerance.
        right |= abs(got.astype(np.float64) - expected) <= np.maximum(atol, rtol * abs(expected))
        right |= np.isnan(got) & np.isnan(expected)
    assert right.all(), (
        f"{(~right).sum()} of {right.size} differ: {got[~right][:3]}, not {expected[~right][:3]}"
    )


def run(name):
    way, _, name = name.partition(": ")
    suite, case = cases()[name]
    if way == "stock":
        module, inputs, file = upstream.export_case(suite, case)
    else:
        module = suite.module_factory(**case.construct)
        torch.manual_seed(0)
        inputs = tuple(map(upstream._materialize, case.inputs))
        example = tuple(map(upstream._materialize, case.export_inputs)) if case.export_inputs else inputs
        file = etwgpu.export(module, cloned(example), dynamic_shapes=case.dynamic_shapes)
    rtol = suite.rtol if case.rtol is None else case.rtol
    atol = suite.atol if case.atol is None else case.atol
    calls = common.sequence(inputs, functools.partial(golden, suite, case, copy.deepcopy(module)))
    with etwgpu.load(file.buffer) as program:
        for number, call in enumerate(calls, 1):
            results = leaves(program(*cloned(call)))
            assert not program.stats.cpu_ops, program.stats.cpu_ops
            try:
                for result, expected in zip(results, golden(suite, case, module, cloned(call)), strict=True):
                    assert_within(result, expected, rtol, atol)
            except AssertionError as error:
                return [(common.WRONG, f"call {number}: {error}")]
    return [common.passed(calls)]


def names():
    return [f"{way}: {name}" for name in cases() for way in ("stock", "ours")]


SUITE = common.Suite(names, run, lambda name: name.partition(":")[0])

if __name__ == "__main__":
    common.main(__doc__, SUITE)
