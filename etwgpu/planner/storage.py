"""Gives each stored tensor its form in memory: a dtype, an order of dimensions, and a kind of buffer."""

from collections.abc import Mapping
from dataclasses import dataclass

from etwgpu.ir.dtype import DType
from etwgpu.ir.tensor import Constant, Input, State, Tensor
from etwgpu.plan.plan import Buffer
from etwgpu.plan.target import Target
from etwgpu.planner.fusion import Fusion
from etwgpu.planner.in_place import Placement
from etwgpu.planner.layout import Strides, dense_strides, layouts
from etwgpu.planner.precision import halved
from etwgpu.shaders.wgsl.storage import Storage


@dataclass
class Storages:
    of: Mapping[Tensor, Storage]
    # Typical distances in memory along each dimension, of a tensor or of what it is made from.
    strides: Mapping[Tensor, Strides]
    status: Storage
    # Those that are not scratch, each as one buffer of any size.
    fixed: Mapping[Storage, Buffer]


def assign_storages(placement: Placement, fusion: Fusion, target: Target, half: bool) -> Storages:
    flow = placement.flow
    orders, strides = layouts(flow, fusion)
    narrow = halved(flow, fusion.stored) if half else set()
    storages: dict[Tensor, Storage] = {}

    def storage(tensor: Tensor) -> Storage:
        if tensor not in storages:
            if tensor in flow.writes.overwrites:
                storages[tensor] = storage(flow.writes.overwrites[tensor])
            else:
                dtype = DType.float16 if tensor in narrow else tensor.dtype
                storages[tensor] = Storage.of(dtype, tensor.shape, target, orders.get(tensor, ()))
        return storages[tensor]

    for tensor in flow.tensors:
        if tensor in fusion.stored:
            storage(tensor)
    for write, undo in placement.undo.items():
        storages[undo] = storages[write]
        strides[undo] = dense_strides(undo, range(undo.rank))

    status = Storage.of(DType.uint32, (4,), target)
    fixed = {status: Buffer("status", 16)}
    handed_out = {*flow.items.values(), *(x for x in placement.outputs if isinstance(x, Tensor))}
    for tensor, place in storages.items():
        if isinstance(tensor, Constant):
            fixed[place] = Buffer("weight", place.nbytes, tensor.key)
        elif isinstance(tensor, State):
            fixed[place] = Buffer("state", place.nbytes, tensor.key, name=tensor.name)
        elif isinstance(tensor, Input):
            fixed[place] = Buffer("input", place.nbytes)
        elif tensor in handed_out:
            fixed[place] = Buffer("output", place.nbytes)
    return Storages(storages, strides, status, fixed)
