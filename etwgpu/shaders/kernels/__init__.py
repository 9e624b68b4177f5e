"""A kernel generator for each primitive."""

from collections.abc import Callable, Mapping
from typing import Any

from etwgpu.ir.primitives import (
    Attention,
    Greedy,
    Matmul,
    NormedMatmul,
    Recurrence,
    Reduce,
    Scan,
    Scatter,
    UserKernel,
)
from etwgpu.ir.tensor import Map, Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention.choose import attention_kernels
from etwgpu.shaders.kernels.greedy import greedy_kernels
from etwgpu.shaders.kernels.map import map_kernels
from etwgpu.shaders.kernels.matmul.choose import matmul_kernels
from etwgpu.shaders.kernels.recurrence import recurrence_kernels
from etwgpu.shaders.kernels.reduce import reduce_kernels
from etwgpu.shaders.kernels.scan import scan_kernels
from etwgpu.shaders.kernels.scatter import scatter_kernels
from etwgpu.shaders.kernels.user import user_kernels

# Each takes a root of its own type, and the job.
GENERATORS: Mapping[type[Tensor], Callable[[Any, Job], list[Kernel]]] = {
    Map: map_kernels,
    Reduce: reduce_kernels,
    Scan: scan_kernels,
    Scatter: scatter_kernels,
    Matmul: matmul_kernels,
    NormedMatmul: matmul_kernels,
    Attention: attention_kernels,
    Recurrence: recurrence_kernels,
    Greedy: greedy_kernels,
    UserKernel: user_kernels,
}


def generate(job: Job) -> list[Kernel]:
    """The dispatches that do `job`, in running order."""
    root = job.roots[0]
    return GENERATORS[type(root)](root, job)
