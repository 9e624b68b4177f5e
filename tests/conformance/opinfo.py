"""PyTorch's OpInfo samples in float32, int64 and bool, for the registry's ops, nn.functional and fft."""

import contextlib
import functools

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import etwgpu
from etwgpu import exporter, ops
from etwgpu.backend.nodes import op_name
from etwgpu.testing.comparison import leaves
from tests.conformance import common
from tests.conformance.common import PASSED, REFUSED, UNEXPORTABLE, WRONG

# Samples of one op share a file, since an export takes longer than a run.
BATCH = 40
# Of an op with more samples than this, such as max_pool, evenly spaced ones run.
MOST = 120
# Their results are random or uninitialized.
UNDEFINED = (
    "empty",
    "new_empty",
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "cauchy",
    "exponential",
)
UNDEFINED += (
    "geometric",
    "log_normal",
    "resize_",
    "resize_as_",
    "nn.functional.rrelu",
    "nn.functional.fractional",
)
# Of equal values, eager may name any.
TIES = ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode")


class Sample:
    def __init__(self, op, sample):
        self.op = op
        self.flat, self.tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.inputs = [x.clone() for x in self.flat if isinstance(x, torch.Tensor)]
        self.text = str(sample.summary())[:250]

    def __call__(self, inputs):
        given = iter(inputs)
        flat = [next(given) if isinstance(x, torch.Tensor) else x for x in self.flat]
        args, kwargs = pytree.tree_unflatten(flat, self.tree)
        return leaves(self.op(*args, **kwargs))

    def fresh(self, dtype=None):
        return [x.to(dtype if x.dtype == torch.float32 else None, copy=True) for x in self.inputs]

    def judge(self, results):
        verdict = self._judge(results, self(self.fresh()))
        if verdict[0] == WRONG:
            # A backend sees only the ops that torch has put in the place of this one.
            with contextlib.suppress(Exception):
                exported = exporter.trace(lambda inputs: self(inputs), (self.fresh(),)).run_decompositions()
                claimed = any(
                    op_name(node.target).split(".")[1:2] == [self.op.aten_name]
                    for node in exported.graph.nodes
                    if node.op == "call_function"
                )
                if not claimed and self._judge(results, exported.module()(self.fresh()))[0] == PASSED:
                    return "as torch decomposes it, which is not as in eager", ""
        return verdict

    def _judge(self, results, expected):
        close = functools.partial(torch.testing.assert_close, equal_nan=True)
        if (
            self.op.name in TIES
            and "stable': True" not in self.text
            and len(expected) + len(self.op.name.split("arg")) > 2
        ):
            dim = [d for d in range(self.inputs[0].dim()) if self._names_values(d, results, expected)]
            results = [*results[:-1], expected[-1]] if dim else results
        try:
            close(list(results), expected, rtol=1e-4, atol=1e-5)
        except AssertionError as error:
            # Where eager's own rounding is above the tolerance, the truth is its result in float64.
            with contextlib.suppress(Exception):
                for got, want, exact in zip(results, expected, self(self.fresh(torch.float64)), strict=True):
                    assert got.dtype == want.dtype and want.is_floating_point() | want.is_complex()
                    noise = float((want - exact).abs().nan_to_num(0, 0, 0).max())
                    close(got.to(exact.dtype), exact, rtol=1e-4, atol=max(1e-5, 4 * noise))
                return PASSED, ""
            return WRONG, f"{self.text} {common.brief(error)}"
        return PASSED, ""

    def _names_values(self, dim, results, expected):
        """Whether both index tensors pick the same values along `dim`."""
        x = self.inputs[0]
        with contextlib.suppress(RuntimeError):
            places = [p if p.dim() == x.dim() else p.unsqueeze(dim) for p in (results[-1], expected[-1])]
            return x.gather(dim, places[0]).equal(x.gather(dim, places[1]))
        return False


def runs_once_exported(model, inputs):
    with contextlib.suppress(Exception):
        exporter.trace(model, (inputs(),)).module()(inputs())
        return True
    return False


def attempt(samples):
    """A verdict for each sample. Whatever goes wrong with several is traced to single ones."""

    def model(inputs):
        return [sample(own) for sample, own in zip(samples, inputs)]

    def inputs():
        return [sample.fresh() for sample in samples]

    try:
        with etwgpu.load(etwgpu.export(model, (inputs(),)).buffer) as program:
            results, left = program(inputs()), program.stats.cpu_ops
            reasons = {omission.op: omission.reason for omission in program.method().signature.omissions}
        unclaimed = sorted(set(left) - ops.names())
        if not left:
            tensors = functools.partial(pytree.tree_map_only, np.ndarray, torch.from_numpy)
            return [sample.judge(tensors(result)) for sample, result in zip(samples, results)]
        verdict = (
            ("not claimed", unclaimed[0]) if unclaimed else (REFUSED, f"{left[0]}: {reasons.get(left[0])}")
        )
        if len(samples) > 1 and attempt(samples[:1]) == attempt(samples[-1:]) == [verdict]:
            return [verdict] * len(samples)
    except etwgpu.ExportError as error:
        verdict = UNEXPORTABLE, common.brief(error)[:120]
    except Exception as error:
        verdict = WRONG, f"{samples[0].text} {common.brief(error)}"
        if len(samples) == 1 and not runs_once_exported(model, inputs):
            verdict = UNEXPORTABLE, "torch.export's own program fails"
    if len(samples) == 1:
        return [verdict]
    step = 1 if len(samples) <= 4 else -(-len(samples) // 4)
    return [
        found for start in range(0, len(samples), step) for found in attempt(samples[start : start + step])
    ]


@functools.cache
def cases():
    names = {name.split(".")[1].strip("_") for name in ops.names() if name.startswith("aten.")}
    claimed = names | {name.removesuffix("_copy") for name in names}
    return {
        f"{op.full_name} {str(dtype).removeprefix('torch.')}": (op, dtype)
        for op in op_db
        for dtype in (torch.float32, torch.int64, torch.bool)
        if dtype in op.supported_dtypes("cpu")
        and not op.name.startswith(UNDEFINED)
        and "dropout" not in op.name
        and ({op.name, op.aten_name} & claimed or op.name.startswith(("nn.functional.", "fft.")))
    }


def run(name):
    op, dtype = cases()[name]
    samples = []
    for given in op.sample_inputs("cpu", dtype):
        # Some samples are for an error, for sparse tensors, or for float64, which is not claimed.
        with contextlib.suppress(Exception):
            sample = Sample(op, given)
            tensors = [x for x in (*sample.inputs, *sample(sample.fresh())) if isinstance(x, torch.Tensor)]
            plain = all(
                x.layout == torch.strided and x.dtype not in (torch.float64, torch.complex128)
                for x in tensors
            )
            drops = (
                any(x for x in given.args if type(x) is float)
                if "multi_head" in name
                else given.kwargs.get("dropout_p")
            )
            samples += [sample] * (plain and not drops)
    samples = samples[:: -(-len(samples) // MOST) | 1]
    return [
        found for start in range(0, len(samples), BATCH) for found in attempt(samples[start : start + BATCH])
    ]


if __name__ == "__main__":
    common.main(__doc__, cases(), run, lambda name: name.rpartition(" ")[2])
