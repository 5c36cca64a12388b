"""Solves F(x) = y, where F(x) = affine @ (x, 1) + u(x) takes a field's voxel indices to millimetres.

u is trilinear and repeats its border, so F is continuous: a gap is a stretched cell, and an overlap a folded one.
"""

from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor
from torch.nn import functional

from slipwarp.kernels.compilation import Part, compiled, kernel, tasks

Array = np.ndarray
Vector = Any  # Three floats, as a tuple, which Numba keeps in registers.

TOLERANCE_MM = 0.005
_FAR_MM = 2.0
_BLOCK = 4  # Cells along each edge of the tree's smallest boxes.
# A solution's rank is how far its cell stretches an edge. Up to _REGULAR it is tissue, not a sliding surface.
_REGULAR, _FOLDED, _OUTSIDE, _UNSOLVED = 2.0, 1e4, 1e5, 1e6


def landing_tree(vectors: Tensor, affine: Array) -> tuple[Tensor, Array]:
    """An octree of boxes around where the cells land.

    Returns:
        (N, 6) boxes, as the negated lower corner and the upper one; each level's first box and shape, leaves first.
    """
    levels = [torch.empty(6, *(max(1, -((1 - n) // _BLOCK)) for n in vectors.shape[1:]))]
    _bound(vectors, affine, levels[0])
    while levels[-1].numel() > 6:
        halved = [min(2, n) for n in levels[-1].shape[1:]]
        levels.append(functional.max_pool3d(levels[-1], halved, ceil_mode=True))
    starts = np.cumsum([0] + [level[0].numel() for level in levels[:-1]])
    boxes = torch.cat([level.flatten(1).T for level in levels]).contiguous()
    return boxes, np.column_stack([starts, [level.shape[1:] for level in levels]])


@kernel
def solve(
    part: Part,
    vectors: Array,
    affine: Array,
    fit: Array,
    boxes: Array,
    levels: Array,
    target: Array,
    backward: bool,
    out: Array,
) -> None:
    """With p = target @ (i, j, k, 1), replace each out[:, i, j, k] so that p + out moves from y to its source.

    Args:
        fit: (3, 4), a first guess of x from y.
        backward: each voxel starts from its neighbour's solution, and this makes the last axis run downwards.
    """
    for row in tasks(part, out.shape[1] * out.shape[2]):
        i, j = divmod(np.int64(row), out.shape[2])
        _solve_row(vectors, affine, fit, boxes, levels, target, backward, i, j, out)


@compiled
def _times(m: Array, x: Vector) -> Vector:
    return (
        m[0, 0] * x[0] + m[0, 1] * x[1] + m[0, 2] * x[2] + m[0, 3],
        m[1, 0] * x[0] + m[1, 1] * x[1] + m[1, 2] * x[2] + m[1, 3],
        m[2, 0] * x[0] + m[2, 1] * x[1] + m[2, 2] * x[2] + m[2, 3],
    )


@compiled
def _plus(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@compiled
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compiled
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compiled
def _column(m: Array, axis: int) -> Vector:
    return m[0, axis], m[1, axis], m[2, axis]


@compiled
def _is_inside(u: Array, x: Vector) -> bool:
    _, nx, ny, nz = u.shape
    return -0.5 <= x[0] <= nx - 0.5 and -0.5 <= x[1] <= ny - 0.5 and -0.5 <= x[2] <= nz - 0.5


@compiled
def _cell(x: float, size: int) -> tuple[int, int, float, float]:
    """Along one axis: the two voxels around x, its place between them, and 0 if the border repeats there."""
    within = min(x, size - 1.0) if x > 0 else 0.0  # NaN reads a valid voxel too.
    low = max(min(int(within), size - 2), 0)
    return uint64(low), uint64(min(low + 1, size - 1)), within - low, 1.0 if within == x else 0.0


@compiled
def _component(u: Array, c: int, a: Any, b: Any, d: Any) -> tuple[float, float, float, float]:
    """One component's value, and its slopes along the three axes."""
    (i, i1, x, free_x), (j, j1, y, free_y), (k, k1, z, free_z) = a, b, d
    v0, v1, v2, v3 = u[c, i, j, k], u[c, i, j1, k], u[c, i1, j, k], u[c, i1, j1, k]
    d0, d1, d2, d3 = u[c, i, j, k1] - v0, u[c, i, j1, k1] - v1, u[c, i1, j, k1] - v2, u[c, i1, j1, k1] - v3
    e0, e1, e2, e3 = v0 + z * d0, v1 + z * d1, v2 + z * d2, v3 + z * d3
    near, far = e0 + y * (e1 - e0), e2 + y * (e3 - e2)
    along_y = (1 - x) * (e1 - e0) + x * (e3 - e2)
    along_z = (1 - x) * (d0 + y * (d1 - d0)) + x * (d2 + y * (d3 - d2))
    return near + x * (far - near), free_x * (far - near), free_y * along_y, free_z * along_z


@compiled
def _newton(u: Array, affine: Array, y: Vector, x: Vector, steps: int) -> tuple[Vector, float]:
    """The best point found from x, and its rank; if it is no solution, _UNSOLVED plus its miss in mm."""
    best, least, step, share = x, np.inf, (0.0, 0.0, 0.0), 1.0
    e0, e1, e2 = _column(affine, 0), _column(affine, 1), _column(affine, 2)
    for _ in range(steps):
        cells = _cell(x[0], u.shape[1]), _cell(x[1], u.shape[2]), _cell(x[2], u.shape[3])
        p, q, r = _component(u, 0, *cells), _component(u, 1, *cells), _component(u, 2, *cells)
        miss = _plus(_plus(y, -1.0, _times(affine, x)), -1.0, (p[0], q[0], r[0]))
        error = _dot(miss, miss)
        if error < least:
            a, b = _plus(e0, 1.0, (p[1], q[1], r[1])), _plus(e1, 1.0, (p[2], q[2], r[2]))
            c = _plus(e2, 1.0, (p[3], q[3], r[3]))
            volume = _dot(a, _cross(b, c))
            scale = 1 / volume if abs(volume) > 1e-9 else 1e3
            step = scale * _dot(miss, _cross(b, c)), scale * _dot(miss, _cross(c, a)), scale * _dot(miss, _cross(a, b))
            if error < TOLERANCE_MM**2:
                if _dot(step, step) < 1e-3:  # This last step is free, and keeps a row's errors from adding up.
                    x = _plus(x, 1.0, step)
                if not _is_inside(u, x):
                    return x, _OUTSIDE
                stretch = max(_dot(a, a) / _dot(e0, e0), _dot(b, b) / _dot(e1, e1), _dot(c, c) / _dot(e2, e2))
                return x, np.sqrt(stretch) + (0.0 if volume * _dot(e0, _cross(e1, e2)) > 0 else _FOLDED)
            best, least, share = x, error, min(2 * share, 1.0)
        else:
            share *= 0.4
        x = _plus(best, share, step)
    return best, _UNSOLVED + np.sqrt(least)


@compiled
def _span(u: Array, affine: Array, c: int, i: int, j: int, k: int, cells: int) -> tuple[float, float]:
    """The range of one coordinate over where a cube of cells lands."""
    low, high = np.inf, -np.inf
    for a in range(i, min(i + cells + 1, u.shape[1])):
        for b in range(j, min(j + cells + 1, u.shape[2])):
            start = affine[c, 0] * a + affine[c, 1] * b + affine[c, 3]
            for d in range(k, min(k + cells + 1, u.shape[3])):
                landing = start + affine[c, 2] * d + u[c, uint64(a), uint64(b), uint64(d)]
                low, high = min(low, landing), max(high, landing)
    return low - TOLERANCE_MM, high + TOLERANCE_MM


@kernel
def _bound(part: Part, u: Array, affine: Array, out: Array) -> None:
    for i in tasks(part, out.shape[1]):
        for c, j, k in np.ndindex(3, out.shape[2], out.shape[3]):
            low, high = _span(u, affine, c, _BLOCK * i, _BLOCK * j, _BLOCK * k, _BLOCK)
            out[c, i, j, k], out[3 + c, i, j, k] = -low, high


@compiled
def _search_block(
    u: Array, affine: Array, y: Vector, block: Any, starts: int, best: Vector, rank: float
) -> tuple[Vector, float]:
    for a, b, d in np.ndindex(_BLOCK, _BLOCK, _BLOCK):
        i, j, k = _BLOCK * block[0] + a, _BLOCK * block[1] + b, _BLOCK * block[2] + d
        for c in range(3):
            low, high = _span(u, affine, c, i, j, k, 1)
            if not low <= y[c] <= high:
                break
        else:
            for p, q, r in np.ndindex(starts, starts, starts):
                start = i + (p + 0.5) / starts, j + (q + 0.5) / starts, k + (r + 0.5) / starts
                found, found_rank = _newton(u, affine, y, start, 8)
                if found_rank < rank:
                    best, rank = found, found_rank
            if rank <= _REGULAR:
                break
    return best, rank


@compiled
def _search(
    u: Array,
    affine: Array,
    boxes: Array,
    levels: Array,
    stack: Array,
    y: Vector,
    starts: int,
    best: Vector,
    rank: float,
) -> tuple[Vector, float]:
    """Start anew from `starts` cubed places in each cell that may land on y, until one gives a regular solution."""
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3], waiting = len(levels) - 1, 0, 0, 0, 1
    while waiting and rank > _REGULAR:
        waiting -= 1
        level, i, j, k = stack[waiting, 0], stack[waiting, 1], stack[waiting, 2], stack[waiting, 3]
        if i >= levels[level, 1] or j >= levels[level, 2] or k >= levels[level, 3]:
            continue
        box = levels[level, 0] + (i * levels[level, 2] + j) * levels[level, 3] + k
        for c in range(3):
            if not -boxes[box, c] <= y[c] <= boxes[box, 3 + c]:
                break
        else:
            if level == 0:
                best, rank = _search_block(u, affine, y, (i, j, k), starts, best, rank)
                continue
            for a, b, d in np.ndindex(2, 2, 2):
                stack[waiting, 0], stack[waiting, 1] = level - 1, 2 * i + a
                stack[waiting, 2], stack[waiting, 3] = 2 * j + b, 2 * k + d
                waiting += 1
    return best, rank


@compiled
def _solve_row(
    u: Array,
    affine: Array,
    fit: Array,
    boxes: Array,
    levels: Array,
    target: Array,
    backward: bool,
    i: int,
    j: int,
    out: Array,
) -> None:
    stack, count = np.empty((8 * len(levels), 4), np.int64), out.shape[3]
    offset = trend = (0.0, 0.0, 0.0)
    for n in range(count):
        k = count - 1 - n if backward else n
        place = _times(target, (float(i), float(j), float(k)))
        y = place[0] + out[0, i, j, k], place[1] + out[1, i, j, k], place[2] + out[2, i, j, k]
        guess = _times(fit, y)
        x, rank = _newton(u, affine, y, _plus(_plus(guess, 1.0, offset), 1.0, trend), 16)
        for starts, good_enough in ((1, _REGULAR), (4, _UNSOLVED)):  # A twisted cell can lead its centre astray.
            if rank > good_enough:
                x, rank = _search(u, affine, boxes, levels, stack, y, starts, x, rank)
        if rank > _UNSOLVED + _FAR_MM and not _is_inside(u, guess):
            x = guess  # Beyond a grid that is turned far round. The closest point would smear the grid's edge.
        offset, trend = _plus(x, -1.0, guess), _plus(_plus(x, -1.0, guess), -1.0, offset)
        if n == 0 or _dot(trend, trend) > 0.25:  # A jump does not go on.
            trend = (0.0, 0.0, 0.0)
        out[0, i, j, k], out[1, i, j, k], out[2, i, j, k] = _plus(_times(affine, x), -1.0, place)
