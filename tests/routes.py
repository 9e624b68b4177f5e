"""The three ways from a model to a file, and a check of a loaded program against eager."""

import copy

import torch
from executorch import exir
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import etwgpu


class Model(torch.nn.Module):
    """A module with these buffers, whose forward is `function(self, ...)`."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *args):
        return self.function(self, *args)


def _traced(models, examples, shapes):
    if not isinstance(models, dict):
        return torch.export.export(models, examples, dynamic_shapes=shapes)
    return {name: torch.export.export(model, examples[name]) for name, model in models.items()}


def export(models, examples, shapes=None, **partitioning):
    return etwgpu.export(models, examples, dynamic_shapes=shapes, **partitioning)


def lower(models, examples, shapes=None, *, verify=True, emit=None, **partitioning):
    edge = exir.to_edge_transform_and_lower(
        _traced(models, examples, shapes),
        partitioner=[etwgpu.WgpuPartitioner(**partitioning)],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=verify),
    )
    return edge.to_executorch(emit)


def to_backend(models, examples, shapes=None, *, verify=True, **partitioning):
    config = exir.EdgeCompileConfig(_check_ir_validity=verify)
    edge = exir.to_edge(_traced(models, examples, shapes), compile_config=config)
    return edge.to_backend(etwgpu.WgpuPartitioner(**partitioning)).to_executorch()


def check(route, model, calls, shapes=None, *, cpu_ops=(), tolerance=None, **options):
    """Exports with the first of `calls`, and compares results and changed arguments at each, twice over."""
    eager = copy.deepcopy(model)
    shapes = (tuple(shapes),) if shapes else None
    with etwgpu.load(route(model, copy.deepcopy(calls[0]), shapes, **options).buffer) as program:
        for call in [*calls, calls[0]]:
            ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
            got, wanted = (program(*ours), ours), (eager(*theirs), theirs)
            assert_close(pytree.tree_leaves(got), pytree.tree_leaves(wanted), **(tolerance or {}))
            assert cpu_ops is None or set(program.stats.cpu_ops) == set(cpu_ops)
