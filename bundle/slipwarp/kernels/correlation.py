"""Masked correlation of two images in separable windows."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define
from slipwarp.kernels.separable import bands, mix_rows, separable, transpose

Array = np.ndarray
_ZERO, _ONE = np.float32(0), np.float32(1)
# A variance under this share of the mean square is float32 rounding, as in air at -1000 HU.
_FLAT = np.float32(1e-5)
_EMPTY = np.float32(1e-6)


def local_correlation(a: Tensor, b: Tensor, mask: Tensor, windows: Sequence[Tensor], floor: float) -> Tensor:
    """Each window's (cov + floor) / sqrt((var a + floor)(var b + floor)), and its mass of mask.

    Three (N, X, Y, Z) tensors and three (windows, size) matrices -> (2, N, *windows). With the floor above
    and below, equal images score exactly 1 and feel no pull, however flat they are.
    """
    if not a.shape == b.shape == mask.shape:
        raise ValueError(f"Shapes differ: {tuple(a.shape)}, {tuple(b.shape)} and mask {tuple(mask.shape)}.")
    return _local_correlation(a, b, mask.detach(), *windows, floor)


def local_correlation_definition(
    a: Tensor, b: Tensor, mask: Tensor, wx: Tensor, wy: Tensor, wz: Tensor, floor: float
) -> Tensor:
    # Apart, because b seldom needs a gradient.
    masked_a, masked_b = mask * a, mask * b
    mass, *of_b = separable(torch.stack([mask, masked_b, masked_b * b]), [wx, wy, wz]).unbind()
    of_a, share = (
        separable(torch.stack([masked_a, masked_a * a, masked_a * b]), [wx, wy, wz]),
        mass.clamp(min=float(_EMPTY)),
    )
    (mean_a, aa, ab), (mean_b, bb) = (of_a / share).unbind(), (sums / share for sums in of_b)
    var_a, var_b = aa - mean_a**2, bb - mean_b**2
    varies_a, varies_b = var_a > float(_FLAT) * aa, var_b > float(_FLAT) * bb
    covariance = (ab - mean_a * mean_b) * varies_a * varies_b
    rho = (covariance + floor) * (var_a * varies_a + floor).rsqrt() * (var_b * varies_b + floor).rsqrt()
    return torch.stack([rho, mass])


def _local_correlation_fast(
    a: Tensor, b: Tensor, mask: Tensor, wx: Tensor, wy: Tensor, wz: Tensor, floor: float
) -> tuple[Tensor, Pullback]:
    def correlate(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        out, terms = empty(2, len(a), len(wx), len(wy), len(wz)), empty(len(a), len(wx), len(wz), 3, len(wy))
        _correlate(first, second, mask, wx, wy, wz, np.float32(floor), out, terms)
        return out, terms

    def gradient(first: Tensor, second: Tensor, terms: Tensor, upstream: Tensor) -> Tensor:
        planes, out = empty(len(a), len(wx), a.shape[2], 3, a.shape[3]), empty(*a.shape)
        _widen(terms, upstream[0], wy.T.contiguous(), wz.T.contiguous(), planes)
        _combine(first, second, mask, planes, wx.T.contiguous(), out)
        return out

    output, terms_of_a = correlate(a, b)
    return output, lambda upstream, wanted: [
        gradient(a, b, terms_of_a, upstream) if wanted[0] else None,
        gradient(b, a, correlate(b, a)[1], upstream) if wanted[1] else None,
    ]


_local_correlation = define(
    "local_correlation(Tensor a, Tensor b, Tensor mask, Tensor wx, Tensor wy, Tensor wz, float floor) -> Tensor",
    local_correlation_definition,
    _local_correlation_fast,
)

# Planes hold their channels side by side, as (rows, channels, columns), so that rows are long enough to vectorise.


@compiled
def _filter_across(plane: Array, matrix: Array, band: Array, out: Array) -> None:
    mix_rows(plane.reshape(len(plane), -1), matrix, band, 0, out.reshape(len(out), -1))


@compiled
def _turn(plane: Array) -> Array:
    rows, channels, columns = plane.shape
    out = np.empty((columns, channels, rows), np.float32)
    for c in range(channels):
        transpose(plane[:, c], out[:, c])
    return out


@compiled
def _moments_along_x(a: Array, b: Array, mask: Array, wx: Array, bx: Array, i: int) -> Array:
    _, ny, nz = a.shape
    sums = np.zeros((ny, 6, nz), np.float32)
    for j in range(ny):
        for t in range(bx[i, 0], bx[i, 1]):
            x, tap = uint64(t), wx[i, t]
            for k in range(nz):
                w = tap * mask[x, j, k]
                sums[j, 0, k] += w
                sums[j, 1, k] += w * a[x, j, k]
                sums[j, 2, k] += w * b[x, j, k]
                sums[j, 3, k] += w * a[x, j, k] * a[x, j, k]
                sums[j, 4, k] += w * b[x, j, k] * b[x, j, k]
                sums[j, 5, k] += w * a[x, j, k] * b[x, j, k]
    return sums


@compiled
def _correlate_plane(
    plane: Array, wy: Array, wz: Array, by: Array, bz: Array, floor: float, rho: Array, mass: Array, terms: Array
) -> None:
    """`terms` are such that a window's d rho / d a[x] = weight[x] (terms[0] a[x] + terms[1] b[x] + terms[2])."""
    narrowed, sums = np.empty((len(wy), 6, plane.shape[2]), np.float32), np.empty((len(wz), 6, len(wy)), np.float32)
    _filter_across(plane, wy, by, narrowed)
    _filter_across(_turn(narrowed), wz, bz, sums)
    for k in range(len(wz)):
        for j in range(len(wy)):
            share = _ONE / (sums[k, 0, j] if sums[k, 0, j] > _EMPTY else _EMPTY)
            mean_a, mean_b = sums[k, 1, j] * share, sums[k, 2, j] * share
            aa, bb, ab = sums[k, 3, j] * share, sums[k, 4, j] * share, sums[k, 5, j] * share
            var_a, var_b = aa - mean_a * mean_a, bb - mean_b * mean_b
            varies_a, varies_b = _ONE if var_a > _FLAT * aa else _ZERO, _ONE if var_b > _FLAT * bb else _ZERO
            var_a, var_b = var_a * varies_a + floor, var_b * varies_b + floor
            scale = _ONE / (np.sqrt(var_a) * np.sqrt(var_b))
            value = ((ab - mean_a * mean_b) * varies_a * varies_b + floor) * scale
            of_a, of_b = -value / var_a * varies_a * share, scale * varies_a * varies_b * share
            sums[k, 1, j] = value
            terms[k, 0, j], terms[k, 1, j], terms[k, 2, j] = of_a, of_b, -of_a * mean_a - of_b * mean_b
    transpose(sums[:, 0], mass)
    transpose(sums[:, 1], rho)


@compiled
def _widen_plane(terms: Array, upstream: Array, wy: Array, wz: Array, by: Array, bz: Array, out: Array) -> None:
    weighted, turned = np.empty_like(terms), np.empty((len(terms), terms.shape[2]), np.float32)
    transpose(upstream, turned)
    for k in range(len(terms)):
        for c in range(3):
            for j in range(terms.shape[2]):
                weighted[k, c, j] = terms[k, c, j] * turned[k, j]
    widened = np.empty((len(wz), 3, terms.shape[2]), np.float32)
    _filter_across(weighted, wz, bz, widened)
    _filter_across(_turn(widened), wy, by, out)


@compiled
def _combine_plane(a: Array, b: Array, mask: Array, planes: Array, wx: Array, bx: Array, i: int, out: Array) -> None:
    terms = np.empty(planes.shape[1:], np.float32)
    mix_rows(planes.reshape(len(planes), -1), wx, bx, i, terms.reshape(1, -1))
    for j in range(a.shape[0]):
        for k in range(a.shape[1]):
            out[j, k] = mask[j, k] * (terms[j, 0, k] * a[j, k] + terms[j, 1, k] * b[j, k] + terms[j, 2, k])


@kernel
def _correlate(
    part: Part, a: Array, b: Array, mask: Array, wx: Array, wy: Array, wz: Array, floor: float, out: Array, terms: Array
) -> None:
    bx, by, bz = bands(wx), bands(wy), bands(wz)
    for task in tasks(part, len(a) * len(wx)):
        n, i = divmod(task, len(wx))
        plane = _moments_along_x(a[n], b[n], mask[n], wx, bx, i)
        _correlate_plane(plane, wy, wz, by, bz, floor, out[0, n, i], out[1, n, i], terms[n, i])


@kernel
def _widen(part: Part, terms: Array, upstream: Array, wy: Array, wz: Array, planes: Array) -> None:
    by, bz = bands(wy), bands(wz)
    for task in tasks(part, len(planes) * planes.shape[1]):
        n, i = divmod(task, planes.shape[1])
        _widen_plane(terms[n, i], upstream[n, i], wy, wz, by, bz, planes[n, i])


@kernel
def _combine(part: Part, a: Array, b: Array, mask: Array, planes: Array, wx: Array, out: Array) -> None:
    bx = bands(wx)
    for task in tasks(part, len(a) * len(wx)):
        n, i = divmod(task, len(wx))
        _combine_plane(a[n, i], b[n, i], mask[n, i], planes[n], wx, bx, i, out[n, i])
