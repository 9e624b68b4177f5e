"""The float ops that ExecuTorch's Vulkan exporter fuses into being, and its training ops."""

from typing import Any

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.promotion import F32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, where
from etwgpu.ops.aten import norms
from etwgpu.ops.aten.activations import silu
from etwgpu.ops.aten.conv import convolution
from etwgpu.ops.blocks.attend import attend
from etwgpu.ops.blocks.reduce import item, matmul, reduce
from etwgpu.ops.registry import elementwise, lowers


@lowers("et_vk.prepack.default")
def prepack(x: Tensor) -> Tensor:
    return x


@lowers("et_vk.conv_with_clamp.default")
def conv_with_clamp(x: Tensor, *rest: Any) -> Tensor:
    *arguments, least, most = rest
    result = convolution(x, *arguments)
    result = result if least is None else result.call("max", least)
    return (result if most is None else result.call("min", most)).to(x.dtype)


@elementwise("et_vk.swiglu.default")
def swiglu(gate: Expr, up: Expr) -> Expr:
    return silu(gate) * up


@lowers("et_vk.rms_norm.default")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norms.rms_norm(x, [x.shape[-1]], weight, eps)


@lowers("et_vk.sdpa.default")
def sdpa(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    return attend(q, k, v, attn_mask, scale, empty_row_value=float("nan")).to(q.dtype)


@lowers("et_vk.select_as_symint.default")
def select_as_symint(x: Tensor, dim: int, index: Size) -> Size:
    size = x.shape[x.axis(dim)]
    shapes.require((index >= -size) * (index < size), "index {} is out of range for size {}", index, size)
    return item(x.narrow(dim, index % size, 1))


@lowers("et_vk.grid_priors.default")
def grid_priors(x: Tensor, stride: int, offset: float) -> Tensor:
    height, width = x.shape[-2:]

    def element(row: Size, column: Size, which: Size) -> Expr:
        return (expr.of(sym.where(which, row, column), F32) + offset) * stride

    return build((height, width, 2), element).reshape(height * width, 2)


def _rotated_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each two neighbours of `x` as a complex number, times `cos + i sin`."""
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    signs = build([2], lambda i: expr.of(2 * i - 1, F32))
    turned = pairs * cos.unsqueeze(-1) + pairs.reindex(-1, 2, lambda i: 1 - i) * signs * sin.unsqueeze(-1)
    return turned.reshape(*x.shape).to(x.dtype)


@lowers("et_vk.apply_rotary_emb.default")
def rotary(xq: Tensor, xk: Tensor, freqs_cos: Tensor, freqs_sin: Tensor) -> list[Tensor]:
    return [_rotated_pairs(x, freqs_cos.unsqueeze(-2), freqs_sin.unsqueeze(-2)) for x in (xq, xk)]


@lowers("et_vk.apply_rotary_emb_interleaved.default")
def rotary_interleaved(x: Tensor, freqs_cis: Tensor) -> Tensor:
    table = freqs_cis.reshape(x.shape[-2], x.shape[-1] // 2, 2)
    return _rotated_pairs(x, *(table.narrow(2, part, 1).without(2) for part in range(2)))


@lowers("et_vk.apply_rotary_emb_hf.default")
def rotary_halves(
    xq: Tensor, xk: Tensor, freqs_cos: Tensor, freqs_sin: Tensor, start_pos: Size
) -> list[Tensor]:
    rows, width = freqs_cos.shape
    stop = start_pos + xq.shape[1]
    shapes.require(
        (start_pos >= 0) * (stop <= rows), "positions {} to {} are not among {}", start_pos, stop, rows
    )

    def rotated(x: Tensor) -> Tensor:
        shapes.require(width <= x.shape[-1], "a table of {} is wider than a head of {}", width, x.shape[-1])

        def element(batch: Size, position: Size, head: Size, d: Size) -> Expr:
            other = x.at(batch, position, head, (d + width // 2) % width)
            cos, sin = (table.at(start_pos + position, d) for table in (freqs_cos, freqs_sin))
            own = x.at(batch, position, head, d)
            return expr.branch(d < width, own * cos + expr.select(d < width // 2, -other, other) * sin, own)

        return build(x.shape, element).to(x.dtype)

    return [rotated(xq), rotated(xk)]


@lowers("et_vk.fused_ce.default")
def cross_entropy(logits: Tensor, labels: Tensor, n_valid: Number) -> tuple[Tensor, Tensor]:
    """The mean loss and its gradient. A negative label leaves its row out."""
    logarithms = norms.log_softmax(logits, -1)
    counts = (labels >= 0).unsqueeze(-1)

    def is_label(row: Size, column: Size) -> Expr:
        label = expr.checked(
            labels.at(row).call("max", 0), logits.shape[1], "label {} is not among {} classes"
        )
        return label.to(I64).eq(column)

    chosen = build(logits.shape, is_label)
    loss = reduce("add", where(chosen & counts, -logarithms, 0.0), [1]) / n_valid
    gradient = where(counts, (logarithms.call("exp") - chosen.to(F32)) / n_valid, 0.0)
    return reduce("add", loss, [0]).reshape().to(logits.dtype), gradient.to(logits.dtype)


@lowers("et_vk.linear_dW.default")
def weight_gradient(d_out: Tensor, x: Tensor) -> Tensor:
    rows = sym.product(x.shape[:-1])
    return matmul(d_out.reshape(rows, d_out.shape[-1]).transpose(), x.reshape(rows, x.shape[-1])).to(x.dtype)


@lowers("et_vk.adamw_step.default")
def adamw_step(
    param: Tensor,
    m: Tensor,
    v: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction1: float,
    bias_correction2: float,
) -> list[Tensor]:
    m = m * beta1 + grad * (1 - beta1)
    v = v * beta2 + grad * grad * (1 - beta2)
    step = m / bias_correction1 / ((v / bias_correction2).call("sqrt") + eps)
    # Once as results, and once as the new values of the arguments.
    return [x.to(param.dtype) for x in (param * (1 - lr * weight_decay) - step * lr, m, v)] * 2
