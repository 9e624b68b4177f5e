"""Quantizes rows of float32 weights."""

from typing import Any

import numpy as np

from etwgpu.llm.export.blocks import Array, Blocks

GROUP = 32
# How many steps more than the codes have a group's range is tried in. More steps clip its extremes.
_EXTRA_STEPS = (-0.6, -0.2, 0.2, 0.6, 1.0)
_TINY = 1e-30


def searched(rows: Array, bits: int) -> Blocks:
    """Each group has a byte for its scale and one for its offset, in units that belong to its row."""
    top = 2**bits - 1
    # With a column for each group, NumPy's loops run along memory.
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)
    exact = np.stack(_best_grid(groups, top), axis=-1).reshape(len(rows), -1, 2)
    units = np.maximum(np.abs(exact).max(axis=1, keepdims=True) / 255, _TINY) * np.array([1, -1], np.float32)
    subscales = np.rint(exact / units).clip(0, 255)
    scale, offset = np.ascontiguousarray((subscales * units).reshape(-1, 2).T)
    codes = _codes(groups - offset, 1 / np.maximum(scale, _TINY), top).astype(np.uint8)
    return Blocks(codes.T.reshape(rows.shape), units, subscales.astype(np.uint8))


def _best_grid(groups: Array, top: int) -> tuple[Array, Array]:
    """The scale and offset of each column. For the codes of a few grids they are fitted by least squares.

    Large weights count more: the inputs that meet them tend to be large too.
    """
    least = np.minimum(groups.min(axis=0), 0)
    span = np.maximum(groups.max(axis=0) - least, _TINY)
    shifted = groups - least
    shifted /= span
    importance = np.abs(groups)
    usual = importance.mean(axis=0)
    floor = usual + 1e-6 * span
    importance += floor
    importance /= len(groups) * (usual + floor)
    mean = _dot(importance, shifted)
    centered = shifted - mean
    centered *= importance
    best = np.zeros_like(span)
    scale = np.full_like(span, 1 / top)
    offset = np.zeros_like(span)
    for extra in _EXTRA_STEPS:
        codes = _codes(shifted, top + extra, top)
        weighted = codes * importance
        mean_code = weighted.sum(axis=0)
        variance = _dot(weighted, codes) - mean_code**2
        covariance = _dot(centered, codes)
        slope = covariance / np.maximum(variance, 1e-3)
        explained = slope * covariance
        better = explained > best
        best = np.maximum(best, explained)
        scale = np.where(better, slope, scale)
        offset = np.where(better, mean - slope * mean_code, offset)
    # An offset is stored without a sign.
    offset = offset * span + least
    return np.where(offset > 0, span / top, scale * span), np.where(offset > 0, least, offset)


def _codes(values: Array, inverse_scale: Array | float, top: int) -> Array:
    codes: Array = values * inverse_scale
    return np.rint(codes, out=codes).clip(0, top, out=codes)


def _dot(a: Array, b: Array) -> Array:
    products: Array = np.einsum("ij,ij->j", a, b)
    return products


def symmetric(rows: Array, group: int, top: int, scale_type: type[np.floating[Any]]) -> tuple[Array, Array]:
    """The signed codes and the scales of torchao's symmetric scheme."""
    groups = rows.reshape(len(rows), -1, group)
    limits = np.finfo(scale_type)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    scales = (largest / (top + 0.5)).clip(limits.smallest_normal, limits.max)
    codes = np.rint(groups * (1 / scales)).clip(-top - 1, top).astype(np.int8)
    return codes.reshape(rows.shape), scales[..., 0].astype(scale_type)
