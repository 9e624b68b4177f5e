"""Which kernel of Attention serves which live query counts."""

from etwgpu.ir import sym
from etwgpu.ir.primitives import Attention
from etwgpu.ir.sym import Size
from etwgpu.plan.target import best_shape
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention import matrix_blocks, operands
from etwgpu.shaders.kernels.attention.decode import MAX_QUERIES, decode_kernels
from etwgpu.shaders.kernels.attention.on_matrices import on_matrices
from etwgpu.shaders.kernels.attention.prefill import prefill


def attention_kernels(root: Attention, job: Job) -> list[Kernel]:
    queries = root.shape[-2]
    keys = root.k.shape[-2]
    few = 0 if queries == keys else queries <= MAX_QUERIES
    kernels = []
    if few != 0:
        kernels += decode_kernels(root, job, few)
    if few != 1:
        kernels.append(_for_many_queries(root, job, 1 - few))
    return kernels


def _for_many_queries(root: Attention, job: Job, when: Size) -> Kernel:
    shape = best_shape(job.target.matrices, "f16")
    # Scores need float32: the softmax turns their absolute error into a relative one.
    if job.context.half and shape and shape.sums == "f32":
        heads = int(root.q.shape[-1]), int(root.shape[-1])
        usual = (*operands.usual_queries(root), sym.typical(root.k.shape[-2]), *heads)
        if blocks := matrix_blocks.candidates(job.target, shape, *usual):
            choice = job.choose(f"attention {usual}", blocks)
            return on_matrices(root, job, choice, when)
    return prefill(root, job, when)
