"""ExecuTorch's WebGPU op cases at their own tolerances: as stock files, and through our partitioner."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from executorch.backends.webgpu.test.op_tests import generate_op_tests as upstream

import etwgpu
from etwgpu.testing.comparison import leaves
from tests.conformance import common


@functools.cache
def cases():
    suites = upstream.op_test_registry.items()
    return {
        f"{op} {case.name or n}": (op, suite, case)
        for op, suite in suites
        for n, case in enumerate(suite.cases)
    }


def judge(file, inputs, goldens):
    try:
        with etwgpu.load(file()) as program:
            results = leaves(program(*inputs))
            assert not program.stats.cpu_ops, program.stats.cpu_ops
        for result, (golden, entry) in zip(results, goldens, strict=True):
            got, inexact = np.asarray(result).astype(golden.dtype), golden.dtype == np.float32
            assert got.shape == golden.shape, (got.shape, golden.shape)
            # As in their driver, an element passes if it is within either tolerance.
            room = np.maximum(entry["atol"], entry["rtol"] * abs(golden)) * inexact
            wrong = ~((got == golden) | (abs(got.astype(np.float64) - golden) <= room))
            assert not wrong.any(), (
                f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]}, not {golden[wrong][:3]}"
            )
    except (AssertionError, etwgpu.Error) as error:
        return common.WRONG, common.brief(error)
    return common.PASSED, ""


def run(name):
    way, _, name = name.partition(": ")
    return [both(name)[way == "ours"]]


@functools.lru_cache(1)
def both(name):
    op, suite, case = cases()[name]
    with tempfile.TemporaryDirectory() as folder:

        def read(spec):
            dtype = np.int8 if spec["dtype"] == "bool" else spec["dtype"]
            return np.fromfile(Path(folder, spec["path"]), dtype).reshape(spec["shape"]).astype(spec["dtype"])

        # Some factories draw their weights, and both files must have the same.
        torch.manual_seed(0)
        entries = upstream.generate_case(op, suite, case, folder)
        stock = Path(folder, entries[0]["pte"]).read_bytes()
        inputs = [torch.from_numpy(read(spec)) for spec in entries[0]["inputs"]]
        goldens = [(read(entry["golden"]), entry) for entry in entries]

    def ours():
        torch.manual_seed(0)
        module = suite.module_factory(**case.construct)
        example = tuple(map(upstream._materialize, case.export_inputs)) if case.export_inputs else inputs
        return etwgpu.export(module, example, dynamic_shapes=case.dynamic_shapes).buffer

    return judge(lambda: stock, inputs, goldens), judge(ours, inputs, goldens)


if __name__ == "__main__":
    names = [f"{way}: {name}" for name in cases() for way in ("stock", "ours")]
    common.main(__doc__, names, run, lambda name: name.partition(":")[0])
