"""Which float32 tensors a graph with `precision="f16"` keeps in memory as float16."""

from etwgpu.ir.primitives import Attention, Matmul, NormedMatmul
from etwgpu.ir.promotion import F32
from etwgpu.ir.tensor import Map, Tensor
from etwgpu.planner.dataflow import Flow


def halved(flow: Flow, stored: set[Tensor]) -> set[Tensor]:
    """The operands of matrix products and of attention, which is where the time goes.

    Statistics, masks, angles and a residual stream that only norms read keep their range and digits.
    """
    multiplied: set[Tensor] = set()
    for tensor in reversed(flow.tensors):
        if isinstance(tensor, NormedMatmul):
            # Its input has not been normed.
            multiplied.add(tensor.b)
        elif isinstance(tensor, Matmul | Attention):
            multiplied.update(tensor.operands[:3])
        elif tensor in multiplied and tensor not in stored:
            multiplied.update(tensor.operands)
    overwritten = set(flow.writes.overwrites.values())
    return {
        t
        for t in (multiplied & stored) - flow.results - overwritten
        if t.dtype is F32 and isinstance(t, Map | Matmul | Attention)
    }
