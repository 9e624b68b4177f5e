"""PyTorch's OpInfo samples in float32, int64 and bool, for the registry's ops, nn.functional and fft."""

import contextlib
import functools
import re

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import etwgpu
from etwgpu import ops
from etwgpu.backend.nodes import op_name
from etwgpu.testing import other_values
from etwgpu.testing.comparison import leaves
from tests.conformance import common
from tests.conformance.common import UNEXPORTABLE, WRONG

# Samples of one op share a file, since an export takes longer than a run.
BATCH = 40
# Of an op with more samples than this, such as max_pool, evenly spaced ones run.
MOST = 120
# Their results are random or uninitialized.
UNDEFINED = re.compile(
    "empty|new_empty|rand|normal|uniform|bernoulli|multinomial|cauchy|exponential|geometric|log_normal"
    "|resize_|resize_as_|nn.functional.rrelu|nn.functional.fractional|.*dropout"
)
# Of equal values, eager may name any.
TIES = ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode")
# What a claimed op may leave to the CPU, as patterns of "op: reason". docs/ops.md states each limit.
LIMITS = (r"aten\.(index_reduce|scatter_reduce)\.\w+: a scatter cannot mul int64",)


class Sample:
    """One of an op's samples, as a function of its tensors, with the `calls` to make of it."""

    def __init__(self, op, sample):
        self.op = op
        self.flat, self.tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.text = str(sample.summary())[:250]
        self.is_stable = bool(sample.kwargs.get("stable"))
        self.inputs = [x.clone() for x in self.flat if isinstance(x, torch.Tensor)]
        self.sorter = sample.kwargs.get("sorter")

    def __call__(self, inputs):
        given = iter(inputs)
        flat = [next(given) if isinstance(x, torch.Tensor) else x for x in self.flat]
        args, kwargs = pytree.tree_unflatten(flat, self.tree)
        return leaves(self.op(*args, **kwargs))

    @functools.cached_property
    def calls(self):
        if self.sorter is None:
            return common.sequence(self.inputs, self)
        # Eager does not check that the sorter sorts the boundaries, so those two stay. A number may be
        # the only other argument.
        boundaries, *values, sorter = self.inputs
        choices = [(how, [boundaries, *other, sorter]) for how, other in other_values.candidates(values)]
        return common.sequence(self.inputs, self, choices)

    def call(self, number):
        """The inputs of one of three calls."""
        return copies(self.calls[min(number, len(self.calls) - 1)])

    def judge(self, results):
        """The verdict on the results of the three calls."""
        for number, result in enumerate(results):
            if fault := self.fault(number, result, self(self.call(number))):
                if self.follows_torchs_decomposition(results):
                    return "as torch decomposes it, which is not as in eager", ""
                return WRONG, f"call {number + 1} of {self.text} {fault}"
        return common.passed(self.calls)

    def follows_torchs_decomposition(self, results):
        """A backend sees only the ops that torch has put in the place of this one."""
        try:
            exported = torch.export.export(Batch([self]), ([self.call(0)],)).run_decompositions()
            expected = [exported.module()([self.call(number)])[0] for number in range(len(results))]
        except Exception:
            return False
        called = [op_name(node.target) for node in exported.graph.nodes if node.op == "call_function"]
        if any(name.split(".")[1:2] == [self.op.aten_name] for name in called):
            return False
        return not any(map(self.fault, range(len(results)), results, expected))

    def fault(self, number, results, expected):
        close = functools.partial(torch.testing.assert_close, equal_nan=True)
        has_indices = len(expected) > 1 or self.op.name == "argsort"
        if self.op.name in TIES and has_indices and not self.is_stable:
            x = self.call(number)[0]
            if any(names_same_values(x, dim, results[-1], expected[-1]) for dim in range(x.dim())):
                results = [*results[:-1], expected[-1]]
        try:
            close(list(results), expected, rtol=1e-4, atol=1e-5)
        except AssertionError as error:
            # Where eager's own rounding is above the tolerance, the truth is its result in float64.
            with contextlib.suppress(Exception):
                exacts = self(copies(self.call(number), torch.float64))
                for got, want, exact in zip(results, expected, exacts, strict=True):
                    assert got.dtype == want.dtype and (want.is_floating_point() or want.is_complex())
                    noise = float((want - exact).abs().nan_to_num(0, 0, 0).max())
                    close(got.to(exact.dtype), exact, rtol=1e-4, atol=max(1e-5, 4 * noise))
                return ""
            return common.brief(error)
        return ""


def copies(tensors, float_type=torch.float32):
    return [x.to(float_type if x.dtype == torch.float32 else x.dtype, copy=True) for x in tensors]


def names_same_values(x, dim, ours, theirs):
    """Whether both index tensors pick the same values along `dim`."""
    with contextlib.suppress(RuntimeError, IndexError):
        places = [p if p.dim() == x.dim() else p.unsqueeze(dim) for p in (ours, theirs)]
        return x.gather(dim, places[0]).equal(x.gather(dim, places[1]))
    return False


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, inputs):
        return [sample(own) for sample, own in zip(self.samples, inputs)]

    def call(self, number):
        return [sample.call(number) for sample in self.samples]


def attempt(samples):
    """A verdict for each sample. Whatever goes wrong with several is traced to single ones."""
    batch = Batch(samples)
    try:
        with etwgpu.load(etwgpu.export(batch, (batch.call(0),)).buffer) as program:
            results = [program(batch.call(number)) for number in range(3)]
            on_cpu = program.stats.cpu_ops
            reasons = {omission.op: omission.reason for omission in program.method().signature.omissions}
    except Exception as error:
        if len(samples) == 1:
            return [blame(batch, error)]
    else:
        if not on_cpu:
            results = pytree.tree_map_only(np.ndarray, torch.from_numpy, results)
            return [sample.judge(own) for sample, own in zip(samples, zip(*results))]
        if len(samples) == 1:
            return [excuse(on_cpu, reasons)]
    step = 1 if len(samples) <= 8 else -(-len(samples) // 4)
    return [
        found for start in range(0, len(samples), step) for found in attempt(samples[start : start + step])
    ]


def excuse(on_cpu, reasons):
    """The verdict on a sample that left ops to the CPU."""
    if unclaimed := sorted(set(on_cpu) - ops.names()):
        return "not claimed", unclaimed[0]
    refusals = [f"{op}: {reasons.get(op)}" for op in on_cpu]
    for refusal in refusals:
        if not any(re.match(limit, refusal) for limit in LIMITS):
            return WRONG, f"refused, beyond the stated limits: {refusal}"
    return "beyond a stated limit", refusals[0]


def blame(batch, error):
    """The verdict on a sample that raised."""
    if isinstance(error, etwgpu.ExportError):
        if common.fails_upstream(error, batch, (batch.call(0),)):
            return UNEXPORTABLE, common.brief(error)[:120]
    elif isinstance(error, etwgpu.Error):
        try:
            module = torch.export.export(batch, (batch.call(0),)).module()
            for number in range(2):
                module(batch.call(number))
        except Exception:
            return UNEXPORTABLE, "torch.export's own program fails"
    return WRONG, f"{batch.samples[0].text} {common.brief(error)}"


@functools.cache
def cases():
    names = {name.split(".")[1].strip("_") for name in ops.names() if name.startswith("aten.")}
    claimed = names | {name.removesuffix("_copy") for name in names}
    return {
        f"{op.full_name} {str(dtype).removeprefix('torch.')}": (op, dtype)
        for op in op_db
        for dtype in (torch.float32, torch.int64, torch.bool)
        if dtype in op.supported_dtypes("cpu")
        and not UNDEFINED.match(op.name)
        and ({op.name, op.aten_name} & claimed or op.name.startswith(("nn.functional.", "fft.")))
    }


def is_comparable(sample, given):
    """Some samples are for an error, for dropout, for CUDA, for sparse tensors or for float64."""
    if given.kwargs.get("dropout_p"):
        return False
    if "multi_head" in sample.op.name and any(x for x in given.args if type(x) is float):
        return False
    try:
        results = sample(copies(sample.inputs))
    except Exception:
        return False
    tensors = [x for x in (*sample.inputs, *results) if isinstance(x, torch.Tensor)]
    return all(
        x.is_cpu and x.layout == torch.strided and x.dtype not in (torch.float64, torch.complex128)
        for x in tensors
    )


def run(name):
    op, dtype = cases()[name]
    every = [(Sample(op, given), given) for given in op.sample_inputs("cpu", dtype)]
    samples = [sample for sample, given in every if is_comparable(sample, given)]
    # An odd step does not fall in with the samples' alternating options.
    samples = samples[:: -(-len(samples) // MOST) | 1]
    return [
        found for start in range(0, len(samples), BATCH) for found in attempt(samples[start : start + BATCH])
    ]


SUITE = common.Suite(cases, run, lambda name: name.rpartition(" ")[2])

if __name__ == "__main__":
    common.main(__doc__, SUITE)
