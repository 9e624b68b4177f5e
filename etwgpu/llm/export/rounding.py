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
    steps = groups - offset
    steps *= 1 / np.maximum(scale, _TINY)
    codes = np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)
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
    # Threads hand the GIL on at each of NumPy's calls, so the small ones take all grids at once.
    mean_codes, squares, covariances = np.empty((3, len(_EXTRA_STEPS), len(span)), np.float32)
    codes, weighted = np.empty_like(shifted), np.empty_like(shifted)
    for n, extra in enumerate(_EXTRA_STEPS):
        np.rint(np.multiply(shifted, top + extra, out=codes), out=codes)
        if extra >= 0.5:
            np.minimum(codes, top, out=codes)
        np.multiply(codes, importance, out=weighted).sum(axis=0, out=mean_codes[n])
        _dot(weighted, codes, squares[n])
        _dot(centered, codes, covariances[n])
    slopes = covariances / np.maximum(squares - mean_codes**2, 1e-3)
    explained = slopes * covariances
    # Of grids that differ only by rounding the first wins, so that equal groups get equal scales.
    best = (explained >= explained.max(axis=0) * (1 - 5e-6)).argmax(axis=0), np.arange(len(span))
    fits = explained[best] > 0
    scale = np.where(fits, slopes[best], 1 / top)
    offset = np.where(fits, mean - scale * mean_codes[best], 0)
    # An offset is stored without a sign.
    offset = offset * span + least
    return np.where(offset > 0, span / top, scale * span), np.where(offset > 0, least, offset)


def _dot(a: Array, b: Array, out: Array | None = None) -> Array:
    products: Array = np.einsum("ij,ij->j", a, b, out=out)
    return products


def symmetric(rows: Array, group: int, top: int, scale_type: type[np.floating[Any]]) -> tuple[Array, Array]:
    """The signed codes and the scales of torchao's symmetric scheme."""
    groups = rows.reshape(len(rows), -1, group)
    limits = np.finfo(scale_type)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    scales = (largest / (top + 0.5)).clip(limits.smallest_normal, limits.max)
    codes = np.rint(groups * (1 / scales)).clip(-top - 1, top).astype(np.int8)
    return codes.reshape(rows.shape), scales[..., 0].astype(scale_type)
