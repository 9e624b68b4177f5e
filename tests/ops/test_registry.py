"""What the registry accepts will load, and what it refuses is no bug in disguise."""

import pytest

from etwgpu import ops
from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.ir.tensor import Tensor, pointwise
from etwgpu.ops import registry
from tests.graphs import F32, Sketch

VECTOR = TensorType(F32, (4,))
BINARY = "add sub mul div eq lt le max min quotient fmod and or xor shl shr complex copysign atan2 hypot fmax"
OPERANDS = {"fma": 3, "field": 3, "saturate": 3, "pow": 2, "nibble": 2} | dict.fromkeys(BINARY.split(), 2)


@pytest.mark.parametrize("dtype", expr.FUNCTIONS["add"], ids=str)
def test_shaders_have_every_scalar_function_that_lowerings_may_use(dtype, monkeypatch):
    names = [name for name, dtypes in expr.FUNCTIONS.items() if dtype in dtypes]

    def apply(name, *operands):
        return pointwise(lambda *values: expr.apply(name, *values), *operands[: OPERANDS.get(name, 1)])

    monkeypatch.setitem(registry.LOWERINGS, "test.apply.default", apply)
    g = Sketch()
    operands = [g.input(4, dtype=dtype) for _ in range(3)]
    run = g.load(*(g("test.apply.default", name, *operands) for name in names))
    assert [result.shape for result in run(*[dtype.numpy.type([1, 1, 1, 1])] * 3)] == [(4,)] * len(names)


@pytest.mark.parametrize(
    ("op", "dtype", "args"),
    [("aten.silu.default", DType.complex64, []), ("aten.pow.Tensor_Scalar", DType.uint32, [5])],
)
def test_an_op_that_no_shader_could_run_is_refused(op, dtype, args):
    assert f"for {dtype}" in ops.refusal(op, [TensorType(dtype, (4,)), *args], {})


def test_a_bug_in_a_lowering_is_raised_and_wrong_arguments_are_refused(monkeypatch):
    def typo(x: Tensor, sizes: list[int]):
        return x.rehsape(*sizes)

    monkeypatch.setitem(registry.LOWERINGS, "test.typo.default", typo)
    with pytest.raises(registry.LoweringFailed, match="rehsape"):
        ops.refusal("test.typo.default", [VECTOR, [2, 2]], {})
    assert "argument sizes" in ops.refusal("test.typo.default", [VECTOR, [2, VECTOR]], {})
    assert "sizes" in ops.refusal("test.typo.default", [VECTOR], {})
