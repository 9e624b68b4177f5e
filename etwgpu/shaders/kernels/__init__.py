"""A kernel generator for each primitive. Importing its module registers it."""

from etwgpu.shaders.kernels import attention, map, reduce, scan, scatter
from etwgpu.shaders.kernels.matmul import choose
