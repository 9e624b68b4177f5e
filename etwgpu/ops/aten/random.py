"""Random numbers: a hash of the program's seed, the op and the element. They are not torch's numbers."""

import math

from etwgpu.ir import expr, shapes
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Number
from etwgpu.ir.graph import SEED_KEY
from etwgpu.ir.promotion import BOOL, F32, I32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import State, Tensor, build, full, where
from etwgpu.ops import context
from etwgpu.ops.aten.sort import sort
from etwgpu.ops.registry import lowers

SEED = State((), I64, SEED_KEY, SEED_KEY)
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_DIGITS = {DType.float16: 11, DType.bfloat16: 8}


def next_seed() -> Tensor:
    return (SEED + GOLDEN).call("scramble")


def words(shape: list[Size]) -> Tensor:
    """64 random bits for each element."""
    lowering = context.current()
    lowering.draws += 1
    stream: Tensor = (SEED ^ lowering.draws).call("scramble").materialized()
    places = build(shape, lambda *index: expr.of(shapes.flatten(index, shape), I64))
    return (stream + places * GOLDEN).call("scramble")


@lowers("aten.rand.default")
def rand(size: list[Size], *, dtype: DType | None = None) -> Tensor:
    digits = _DIGITS.get(dtype or F32, 24)
    return ((words(size).to(I32) & (1 << digits) - 1) * 2.0**-digits).to(dtype or F32)


@lowers("aten.randn.default")
def randn(size: list[Size], *, dtype: DType | None = None) -> Tensor:
    radius = ((1 - rand(size)).call("log") * -2).call("sqrt")
    return (radius * (rand(size) * (2 * math.pi)).call("cos")).to(dtype or F32)


@lowers("aten.randint.low")
def randint(low: Size, high: Size, size: list[Size], *, dtype: DType | None = None) -> Tensor:
    shapes.require(high > low, "there is no integer from {} to below {}", low, high)
    return ((words(size) & 2**63 - 1).call("fmod", high - low) + low).to(dtype or I64)


@lowers("aten.randint.default")
def randint_from_zero(high: Size, size: list[Size], *, dtype: DType | None = None) -> Tensor:
    return randint(0, high, size, dtype=dtype)


@lowers("aten.randperm.default")
def randperm(n: Size, *, dtype: DType | None = None) -> Tensor:
    return sort(words([n]))[1].to(dtype or I64)


@lowers("aten.rand_like.default")
def rand_like(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    return rand(list(x.shape), dtype=dtype or x.dtype)


@lowers("aten.randn_like.default")
def randn_like(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    return randn(list(x.shape), dtype=dtype or x.dtype)


@lowers("aten.uniform.default", whole=True)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: None = None) -> Tensor:
    return (rand_like(x) * (high - low) + low).to(x.dtype)


@lowers("aten.normal_functional.default")
def normal(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: None = None) -> Tensor:
    return (randn(list(x.shape)) * std + mean).to(x.dtype)


@lowers("aten.bernoulli.default", "aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(x: Tensor, p: Tensor | Number | None = None, *, generator: None = None) -> Tensor:
    return (rand(list(x.shape)) < (x if p is None else p)).to(x.dtype)


@lowers("aten.native_dropout.default")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, full(x.shape, True, BOOL)
    kept = rand(list(x.shape)) >= p
    return (x * where(kept, 1 / (1 - p) if p < 1 else 0.0, 0.0)).to(x.dtype), kept
