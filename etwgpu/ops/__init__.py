"""What each op means, in a few primitives. Importing a module registers its lowerings."""

from etwgpu.ops import generation, vision
from etwgpu.ops.aten import (
    activations,
    arithmetic,
    attention,
    backward,
    conv,
    creation,
    cumulative,
    distance,
    fft,
    indexing,
    linalg,
    logic,
    norms,
    pools,
    random,
    rearrange,
    recurrent,
    reductions,
    resample,
    scatter,
    sizes,
    sort,
    views,
)
from etwgpu.ops.executorch import llama, vulkan, vulkan_quantized
from etwgpu.ops.lower import lower, refusal
from etwgpu.ops.quantized import affine, blocks
from etwgpu.ops.registry import CUSTOM, KEEP_WHOLE, LOWERINGS

__all__ = ["CUSTOM", "KEEP_WHOLE", "lower", "names", "refusal"]


def names() -> frozenset[str]:
    """The registered ops."""
    return frozenset(LOWERINGS)
