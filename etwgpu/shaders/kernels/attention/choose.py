"""Which kernel of Attention serves which live query counts."""

from etwgpu.ir.primitives import Attention
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention.decode import decode
from etwgpu.shaders.kernels.attention.prefill import prefill

FEW_QUERIES = 2


def attention_kernels(root: Attention, job: Job) -> list[Kernel]:
    queries = root.shape[-2]
    keys = root.k.shape[-2]
    few = 0 if queries == keys else queries <= FEW_QUERIES
    kernels = []
    if few != 0:
        kernels.append(decode(root, job, few))
    if few != 1:
        kernels.append(prefill(root, job, 1 - few))
    return kernels
