"""torchvision's ops for detectors."""

from dataclasses import dataclass

import numpy as np

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Greedy
from etwgpu.ir.promotion import BOOL, F32, I32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, build, full, variables
from etwgpu.ops.aten.indexing import gather, within
from etwgpu.ops.aten.sort import sort
from etwgpu.ops.aten.views import select
from etwgpu.ops.blocks.reduce import item, matmul
from etwgpu.ops.registry import lowers


@lowers("torchvision.nms.default")
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return batched_nms(dets, scores, full(scores.shape, False, BOOL), iou_threshold)


@lowers("etwgpu.batched_nms.default")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    count = shapes.same(boxes.shape[0], scores.numel, "the numbers of boxes and of scores")
    if count == 0:
        return full([0], 0, I64)
    order = sort(scores, descending=True)[1].materialized()
    ordered = boxes.widen().reindex(0, count, lambda n: order.at(n)).materialized()
    fields = (*(select(ordered, 1, n) for n in range(4)), gather(idxs.widen(), 0, order).materialized())
    parameters = [expr.parameter(n, field.dtype) for n, field in enumerate(2 * fields)]
    *a, a_label = parameters[:5]
    *b, b_label = parameters[5:]
    kept = Greedy(fields, a_label.eq(b_label) & _overlaps(a, b, iou_threshold))
    length = item(kept.narrow(0, 0, 1), 0, count, sym.typical(count))
    return build([length], lambda n: order.at(kept.at(sym.min(n + 1, count))))


def _overlaps(a: list[Expr], b: list[Expr], threshold: float) -> Expr:
    def area(box: list[Expr]) -> Expr:
        return (box[2] - box[0]) * (box[3] - box[1])

    width, height = (
        (a[n + 2].call("min", b[n + 2]) - a[n].call("max", b[n])).call("max", 0.0) for n in (0, 1)
    )
    shared = width * height
    return _exceeds(shared, area(a) + area(b) - shared, threshold)


def _exceeds(part: Expr, whole: Expr, threshold: float) -> Expr:
    """Whether their float32 quotient does. Whole coordinates often tie, and a GPU's division is not exact.

    So this compares with the least ratio that rounds above, in products of 12 bits, which are exact.
    """
    near = np.float32(threshold)
    below = near if float(near) <= threshold else np.nextafter(near, np.float32(-np.inf))
    ratio = (float(below) + float(np.nextafter(below, np.float32(np.inf)))) / 2
    ratio_high = float(np.float16(ratio))
    high = (whole.bitcast(I32) & -4096).bitcast(F32)
    excess = part - high * ratio_high - (whole - high) * ratio_high - whole * (ratio - ratio_high)
    return (whole > 0.0) & (excess > 0.0)


def _divided(a: Expr, b: Expr) -> Expr:
    """A GPU's quotient may be two bits off, which would add a sample to a bin of whole pixels."""
    rough = a / b
    return (-rough).call("fma", b, a).call("fma", 1 / b, rough)


@dataclass(frozen=True)
class _Samples:
    """Along one axis of a bin: sample `n` of `count` is at `start + (n + 0.5) * extent / count`.

    Only the `reached` samples from `first` on can lie in the picture, however large the bin is.
    """

    start: Expr
    extent: Expr
    count: Expr
    first: Expr
    reached: Expr

    @staticmethod
    def of(start: Expr, extent: Expr, sampling_ratio: int, size: Size) -> "_Samples":
        if sampling_ratio > 0:
            count = expr.const(sampling_ratio, F32)
            return _Samples(start, extent, count, expr.const(0, F32), count)
        count = extent.call("ceil")
        first = ((-1 - start) * count / extent - 1.5).call("floor").call("fmax", 0.0)
        # Where there are several, they are more than half a pixel apart.
        return _Samples(start, extent, count, first, (count - first).call("min", 2 * size + 8))

    def position(self, n: Expr) -> Expr:
        return self.start + _divided((self.first + n.to(F32) + 0.5) * self.extent, self.count)


def _clamped_taps(position: Expr, size: Size) -> list[tuple[Expr, Expr]]:
    """The two pixels around a position, with their weights. The edge reaches one pixel further out."""
    inside = (position >= -1.0) & (position <= size)
    held = position.call("fmax", 0.0).call("min", size - 1)
    low = held.call("floor")
    weights = (1 - (held - low), held - low)
    pixels = (low.to(I32), (low.to(I32) + 1).call("min", size - 1))
    return [(pixel, expr.select(inside, weight, 0.0)) for pixel, weight in zip(pixels, weights)]


@lowers("torchvision.roi_align.default")
def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: Size,
    pooled_width: Size,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    _, channels, height, width = x.shape

    def element(roi: Size, channel: Size, row: Size, column: Size) -> Expr:
        def samples(axis: int, place: Size, bins: Size, size: Size) -> _Samples:
            start, stop = (rois.at(roi, n + axis) * spatial_scale - (0.5 if aligned else 0.0) for n in (1, 3))
            length = stop - start if aligned else (stop - start).call("max", 1.0)
            extent = _divided(length, expr.of(bins, F32))
            return _Samples.of(start + extent * place, extent, sampling_ratio, size)

        image = within(rois.at(roi, 0).to(I64), x, 0)
        down = samples(1, row, pooled_height, height)
        across = samples(0, column, pooled_width, width)

        def sample(i: Expr, j: Expr) -> Expr:
            terms = [
                x.at(image, channel, y, z) * (y_weight * z_weight)
                for y, y_weight in _clamped_taps(down.position(i), height)
                for z, z_weight in _clamped_taps(across.position(j), width)
            ]
            return terms[0] + terms[1] + terms[2] + terms[3]

        total = expr.total(
            "down", down.reached, lambda i: expr.total("across", across.reached, lambda j: sample(i, j))
        )
        return expr.after(image, total / (down.count * across.count).call("max", 1.0)).to(x.dtype)

    shape = (rois.shape[0], channels, pooled_height, pooled_width)
    return full(shape, 0, x.dtype) if 0 in shape else Map(shape, element(*variables(shape)), (0, 1, 2, 3))


@lowers("torchvision.deform_conv2d.default")
def deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: Size,
    stride_w: Size,
    pad_h: Size,
    pad_w: Size,
    dilation_h: Size,
    dilation_w: Size,
    groups: Size,
    offset_groups: Size,
    use_mask: bool,
) -> Tensor:
    batch, channels, height, width = x.shape
    filters, depth, kernel_h, kernel_w = weight.shape
    places = (batch, *offset.shape[2:])
    window = (kernel_h, kernel_w, depth)

    def term(group: Size, image: Size, row: Size, column: Size, i: Size, j: Size, own: Size) -> Expr:
        channel = group * depth + own
        tap = (channel // (channels // offset_groups) * kernel_h + i) * kernel_w + j
        down = offset.at(image, 2 * tap, row, column).to(F32) + (row * stride_h - pad_h + i * dilation_h)
        across = offset.at(image, 2 * tap + 1, row, column).to(F32) + (
            column * stride_w - pad_w + j * dilation_w
        )
        terms = [
            expr.select(y_inside & z_inside, x.at(image, channel, y, z) * (y_weight * z_weight), 0.0)
            for y, y_weight, y_inside in _padded_taps(down, height)
            for z, z_weight, z_inside in _padded_taps(across, width)
        ]
        value = terms[0] + terms[1] + terms[2] + terms[3]
        return value * mask.at(image, tap, row, column) if use_mask else value

    rows = build((groups, *places, *window), term).reshape(groups, sym.product(places), sym.product(window))
    columns = weight.widen().permute(0, 2, 3, 1).reshape(groups, filters // groups, sym.product(window))
    product = matmul(rows, columns.transpose()).reshape(groups, *places, filters // groups)
    result = product.permute(1, 0, 4, 2, 3).reshape(batch, filters, *places[1:])
    return (result + bias.reshape(filters, 1, 1)).to(x.dtype)


def _padded_taps(position: Expr, size: Size) -> list[tuple[Expr, Expr, Expr]]:
    """The two pixels around a position, with their weights and whether they lie in the picture."""
    low = position.call("floor")
    taps = ((low, 1 - (position - low)), (low + 1, position - low))
    return [(pixel.to(I32), weight, (pixel >= 0.0) & (pixel < size)) for pixel, weight in taps]
