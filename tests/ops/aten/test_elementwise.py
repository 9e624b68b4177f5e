import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import etwgpu
from tests.ops.samples import SPECIAL, WIDTHS, floats, integers

UNARY = {
    "rounding": "abs neg sign floor ceil trunc round frac isnan isinf signbit",
    "exponential": "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid erf erfc",
    "trigonometric": "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
}
ACTIVATIONS = (
    "relu relu6 leaky_relu hardtanh hardsigmoid hardswish silu gelu elu selu softplus mish logsigmoid"
)
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("family", UNARY)
def test_functions_keep_their_digits_and_special_values(family, check):
    check(
        lambda x: [getattr(torch, name)(x) for name in UNARY[family].split()], floats(), rtol=3e-6, atol=1e-30
    )


def test_activations_stay_finite_where_exp_overflows(check):
    def model(x):
        return (
            [getattr(F, name)(x) for name in ACTIVATIONS.split()],
            F.gelu(x, approximate="tanh"),
            x.logit(0.1),
        )

    x = floats()
    check(model, x[~x.isinf()])


def test_gelu_is_as_close_to_the_truth_as_its_input_allows(load_on_gpu):
    program = load_on_gpu(F.gelu, first := torch.linspace(-8, 8, 4001))
    for x in (first, first / 1e3, first * 1e3):
        truth = F.gelu(x.double())
        assert ((program(x) - truth).abs() <= 3e-7 * x.abs()).all()
    special = first.clone()
    special[:5] = torch.tensor([torch.nan, -torch.inf, torch.inf, -1e38, 1e38])
    torch.testing.assert_close(program(special)[:5], F.gelu(special.double())[:5].float(), equal_nan=True)
    assert not program.stats.cpu_ops


def test_binary_functions_on_every_pair_of_special_values(check):
    def model(a, b):
        names = "add sub mul div pow atan2 maximum minimum fmod copysign hypot eq ne lt le gt ge"
        return [getattr(torch, name)(a, b) for name in names.split()], a.clamp(b, b + 1), a**2, a**5, a**-0.5

    values = torch.tensor([*SPECIAL[:9], -3.0, 21.0, 7.0, *SPECIAL[-3:]])
    check(model, values[:, None], values, rtol=3e-6, atol=1e-30)


def test_a_square_root_is_correctly_rounded(load_on_gpu):
    # On some processors, eager's float32 root is one step off.
    program = load_on_gpu(torch.sqrt, first := torch.arange(-90.0, 3000) * 0.7)
    for x in (first, first.flip(0) * 1e5, first):
        torch.testing.assert_close(program(x), x.double().sqrt().float(), rtol=0, atol=0, equal_nan=True)
    assert not program.stats.cpu_ops


def test_rounded_float_division_is_exact(check):
    def model(a, b):
        return a / b, a // b, a.div(b, rounding_mode="trunc"), a % b

    check(
        model, torch.arange(-90.0, 90)[:, None] * 0.7, torch.tensor([-7, -0.7, 0.1, 0.7, 3, 21]), exact=True
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_as_in_eager(dtype, check):
    def model(a, b):
        quotients = a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)
        bits = a & b, a | b, a ^ b, ~a, a << (b & 7), a >> (b & 7)
        return quotients, bits, a + b, a - b, a * b, -a, a.abs(), a**3, a < b, a.maximum(b), a / b, a.sum(0)

    info = torch.iinfo(dtype)
    a = torch.tensor([info.min + 1, info.min // 3, -9, -1, 0, 1, 9, info.max // 5, info.max]).to(dtype)
    check(model, a[:, None], torch.tensor([-100, -3, -1, 1, 3, 100, info.max // 7]).to(dtype), exact=True)


ZEROS = {
    "clamped": lambda x: torch.full_like(x, -1).clamp(min=0),
    "rounded down": lambda x: (torch.ones_like(x, dtype=torch.int32) // 2).float(),
    "negated": lambda x: -torch.zeros_like(x),
    "the logarithm of one": lambda x: torch.arange(4.0).log(),
    "a mask": lambda x: (x > 1) & (x < 3),
    "a negated mask": lambda x: -(x > 1).float(),
    "a choice of numbers": lambda x: torch.where(x > 1, 1.0, 0.0),
}


@pytest.mark.parametrize("name", ZEROS)
def test_a_zero_that_the_compiler_foresees_still_gives_infinity_and_nan(name, check):
    def model(x):
        zero = ZEROS[name](x)
        return x * zero, zero * x, x / zero, zero / x, x // zero, (x * zero).sum(1)

    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[1.5, -2, 0, inf], [inf, nan, 3, -0.5], [0, 1, 2, 3], [-2, -inf, 1, 1]])
    check(model, x, runs=[x.flip(0), x.T.contiguous()])


def test_dividing_an_integer_by_zero_is_an_error(load_on_gpu):
    a = torch.tensor([4, 5])
    program = load_on_gpu(lambda a, b: a // b, a, a - 2)
    with pytest.raises(etwgpu.InputError, match="divided by zero"):
        program(a, a - 4)
    for b in (a - 2, a - 7, a - 2):
        assert program(a, b).equal(a // b) and not program.stats.cpu_ops


def test_every_dtype_converts_to_every_other(check):
    dtypes = [torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32]
    values = torch.tensor([0, 1, 0.5, 2.5, 3.9, 100.3, 127, 1.0009765, 1.00390625, 0.1, 7])
    check(lambda *xs: [x.to(to) for x in xs for to in dtypes], *(values.to(d) for d in dtypes), exact=True)


def test_operands_are_promoted_as_in_eager(check):
    def model(byte, char, half, brain, long, flag):
        weak = half * long[0], byte + 300, char * 1.5, flag + 1, long[0] + char, half == 0.1
        return byte + char, half + brain, long * half, flag * char, flag + flag, flag / flag, weak

    dtypes = torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.int64, torch.bool
    check(model, *(torch.tensor([2, 0, 1, 100, 0.1]).to(dtype) for dtype in dtypes), exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_after_each_op(dtype, check):
    a, b = (torch.randn(2, 67) * 50).to(dtype)
    check(lambda a, b: (a + b - a, a * b * b * b, a / b, (a * 0.3).round()), a, b, exact=True)


def test_masks_of_any_width(check):
    def model(x, column):
        mask = (x > 0) & ~column | (x == -1) ^ column
        return (
            mask,
            mask.logical_xor(x),
            x.masked_fill(mask, -torch.inf),
            torch.where(column, x, x[:1]),
            mask.sum(1),
        )

    def inputs(width):
        return integers(3, width), integers(3, 1) > 0

    check(model, *inputs(5), dynamic=[[1], []], runs=map(inputs, WIDTHS), exact=True)


def test_either_operand_of_a_broadcast_may_be_dynamic(check):
    def inputs(m, n):
        return integers(m, 1), integers(n)

    def model(a, b):
        return a - b, b - a, torch.where(a > 0, b, a[0])

    check(model, *inputs(3, 4), dynamic=[[0], [0]], runs=[inputs(1, 65), inputs(257, 1)], exact=True)


def test_more_workgroups_than_one_grid_dimension_holds(check):
    line = integers(4099, dtype=torch.int8)
    check(lambda line: line[:, None] - line, line, exact=True)


def test_creation_follows_live_sizes(check):
    def model(x):
        n = x.shape[0]
        ranges = (
            torch.arange(n),
            torch.arange(2 * n, 3, -3),
            torch.arange(0.5, 4, 0.25),
            torch.linspace(0, 1, 5),
        )
        return (
            ranges,
            torch.full((n, 2), n),
            torch.eye(n),
            torch.ones_like(x) * n + x.new_zeros(n),
            x / n**0.5,
        )

    check(model, torch.ones(4), dynamic=[[0]], runs=[torch.ones(n) for n in (2, 65, 3)])


def test_size_arithmetic_and_derived_sizes(check):
    def model(a, b):
        n = a.shape[0]
        return a + b[::2], torch.cat([a, b])[n:], b.view(n, 2) * (n % 3 + n // 2) - torch.sym_max(n - 9, 1)

    n = Dim("n", min=4, max=99)
    runs = [(integers(n), integers(2 * n)) for n in (99, 4, 33)]
    check(model, integers(6), integers(12), dynamic_shapes=[{0: n}, {0: 2 * n}], runs=runs, exact=True)


def test_complex_arithmetic(check):
    a, b = torch.randn(2, 9, dtype=torch.complex64)
    check(
        lambda a, b: (a * b + a, a / b, a.abs(), a.exp(), a.conj() * 2, torch.complex(a.imag, b.real)), a, b
    )
