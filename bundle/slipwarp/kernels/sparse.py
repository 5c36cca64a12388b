"""The squared difference of warped maps that are mostly zero, as those of organs are."""

from collections.abc import Callable

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define
from slipwarp.kernels.sampling import corner_steps, locate, mix, row_buffers, sample, store_slopes

Array = np.ndarray
_BITS = 24  # As many as a float32 holds.


def squared_difference(
    moving: Tensor, fixed: Tensor, weight: Tensor, scale: Tensor, matrix: Tensor
) -> Callable[[Tensor], Tensor]:
    """The sum of weight[x] scale[c] (warped[c, x] - fixed[c, x])^2, as a function of the (3, X, Y, Z) field.

    `moving` is (C, ...), and is read as by `sample`. On the CPU, time grows with its non-zero values.
    """
    at_rest = (fixed.square().mul_(weight).sum((1, 2, 3)) * scale).sum()
    groups = [
        (maps, _shown(maps), targets, scales)
        for maps, targets, scales in zip(moving.split(_BITS), fixed.split(_BITS), scale.split(_BITS), strict=True)
    ]
    return lambda ddf: sum((_cross_terms(ddf, *group, weight, matrix) for group in groups), at_rest)


def _shown(maps: Tensor) -> Tensor:
    """For the cell that starts at each voxel, bit c is set if map c is not zero at all of its corners."""
    bits = torch.zeros_like(maps[0], dtype=torch.int32)
    for channel, values in enumerate(maps):
        bits.add_(values != 0, alpha=1 << channel)
    for axis, size in enumerate(bits.shape):
        bits.narrow(axis, 0, size - 1).bitwise_or_(bits.narrow(axis, 1, size - 1).clone())
    return bits.float()


def cross_terms_definition(
    ddf: Tensor, moving: Tensor, shown: Tensor, fixed: Tensor, scale: Tensor, weight: Tensor, matrix: Tensor
) -> Tensor:
    warped = sample(moving[None], ddf[None], matrix)[0]
    return ((warped * (warped - 2 * fixed) * weight).sum((1, 2, 3)) * scale).sum()


def _cross_terms_fast(ddf: Tensor, *arguments: Tensor) -> tuple[Tensor, Pullback]:
    planes, to_ddf = torch.empty(ddf.shape[1], dtype=torch.float64), empty(*ddf.shape)
    _compare(ddf, *arguments, planes, to_ddf)
    return planes.sum().float(), lambda upstream, _: [torch.mul(to_ddf, upstream, out=empty(*ddf.shape))]


_cross_terms = define(
    "cross_terms(Tensor ddf, Tensor moving, Tensor shown, Tensor fixed, Tensor scale, Tensor weight, Tensor matrix)"
    " -> Tensor",
    cross_terms_definition,
    _cross_terms_fast,
)


@compiled
def _compare_plane(
    ddf: Array,
    moving: Array,
    shown: Array,
    fixed: Array,
    scale: Array,
    weight: Array,
    matrix: Array,
    i: int,
    out: Array,
) -> float:
    size, flat, flags = moving.shape[1:], moving.reshape(len(moving), -1), shown.reshape(-1)
    (sx, sy, sz), (first, cell, slope), total = corner_steps(size), row_buffers(out.shape[3]), 0.0
    for j in range(out.shape[2]):
        locate(size, ddf, matrix, False, False, i, j, first, cell)
        slope[:3] = 0
        for k in range(len(first)):
            at = uint64(first[k])
            bits, c = np.int32(flags[at]) if weight[i, j, k] != 0 else np.int32(0), uint64(0)
            while bits:
                if bits & 1:
                    x, y, z = cell[0, k], cell[1, k], cell[2, k]
                    v0, v1, v2, v3 = flat[c, at], flat[c, at + sy], flat[c, at + sx], flat[c, at + sx + sy]
                    d0, d1 = flat[c, at + sz] - v0, flat[c, at + sy + sz] - v1
                    d2, d3 = flat[c, at + sx + sz] - v2, flat[c, at + sx + sy + sz] - v3
                    e0, e1, e2, e3 = v0 + z * d0, v1 + z * d1, v2 + z * d2, v3 + z * d3
                    near, far = mix(e0, e1, y), mix(e2, e3, y)
                    value, target, share = mix(near, far, x), fixed[c, i, j, k], weight[i, j, k] * scale[c]
                    total += share * value * (value - target - target)
                    pull = (share + share) * (value - target)
                    slope[0, k] += pull * (far - near)
                    slope[1, k] += pull * mix(e1 - e0, e3 - e2, x)
                    slope[2, k] += pull * mix(mix(d0, d1, y), mix(d2, d3, y), x)
                bits, c = bits >> 1, c + uint64(1)
        store_slopes(slope, cell, matrix, i, j, out)
    return total


@kernel
def _compare(
    part: Part,
    ddf: Array,
    moving: Array,
    shown: Array,
    fixed: Array,
    scale: Array,
    weight: Array,
    matrix: Array,
    planes: Array,
    out: Array,
) -> None:
    for i in tasks(part, len(planes)):
        planes[i] = _compare_plane(ddf, moving, shown, fixed, scale, weight, matrix, i, out)
