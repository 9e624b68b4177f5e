"""ExecuTorch's bundled programs (.bpte): a .pte with inputs and expected results."""

from typing import Any

import numpy as np

from etwgpu.errors import FormatError
from etwgpu.ir.dtype import DType
from etwgpu.serialization import checks
from etwgpu.serialization.flatbuffer import Schema

_SCHEMA = Schema("""
file_identifier "BP08"; root_type Bundle;
table Bundle { version: uint; suites: [Suite]; program: [ubyte]; }
table Suite { method: string; cases: [Case]; }
table Case { inputs: [Slot]; outputs: [Slot]; }
table Slot { value: Value; }
union Value { Tensor, Int, Bool, Double }
table Tensor { dtype: byte; sizes: [int]; data: [ubyte]; dim_order: [ubyte]; }
table Int { value: long; }
table Bool { value: bool; }
table Double { value: double; }
""")
IDENTIFIER = _SCHEMA.identifier

# An array and its dtype's name, or a number and no name. bfloat16 is widened to float32.
Item = tuple[Any, str]


def read(data: memoryview) -> tuple[memoryview, list[tuple[str, list[Item], list[Item]]]]:
    """The .pte, and each case's method, inputs and results."""
    root = _SCHEMA.decode(data)
    cases = [(suite.method, case) for suite in root.suites for case in suite.cases]
    values = [slot.value for _, case in cases for slot in (*case.inputs, *case.outputs)]
    claimed = sum(len(value.data) for value in values if value.kind == "Tensor")
    checks.require(claimed <= len(data), "it claims more data than it holds")
    return root.program, [(name, _items(case.inputs), _items(case.outputs)) for name, case in cases]


def _items(slots: list[Any]) -> list[Item]:
    return [_tensor(slot.value) if slot.value.kind == "Tensor" else (slot.value.value, "") for slot in slots]


def _tensor(tensor: Any) -> Item:
    kind = checks.tensor(tensor.dtype, tensor.sizes)
    checks.stored(kind)
    order = list(tensor.dim_order) or list(range(len(kind.shape)))
    if sorted(order) != list(range(len(kind.shape))):
        raise FormatError("a tensor's dim order is invalid")
    array = np.frombuffer(checks.span(tensor.data, 0, checks.nbytes(kind), "a tensor"), kind.dtype.numpy)
    if kind.dtype is DType.bfloat16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    stored = array.reshape([tensor.sizes[dim] for dim in order])
    return stored.transpose([order.index(dim) for dim in range(len(order))]), kind.dtype.name
