"""Samples a label map by a trilinear vote among the eight voxels around each position."""

from typing import Any

import numpy as np

from slipwarp.kernels.compilation import Part, compiled, kernel, tasks

Array = np.ndarray
_NUDGE = 1e-4  # Voxels. It keeps rounding in the header from deciding which of two is nearer.
_HEAD_START = 1e-3  # The nearest voxel wins a tie. Settling ties by label would grow or shrink it.


@kernel
def vote(part: Part, labels: Array, vectors: Array, matrix: Array, out: Array) -> None:
    """out[x] = labels near matrix @ (x, 1, vectors[:, x]). Over half a voxel outside, `out` stays as it is."""
    for i in tasks(part, out.shape[0]):
        _vote_plane(labels, vectors, matrix, i, out)


@compiled
def _label(labels: Array, i: int, j: int, k: int) -> Any:
    nx, ny, nz = labels.shape
    return labels[min(max(i, 0), nx - 1), min(max(j, 0), ny - 1), min(max(k, 0), nz - 1)]


@compiled
def _is_thin(labels: Array, i: int, j: int, k: int) -> bool:
    own = labels[i, j, k]
    for a, b, c in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
        if _label(labels, i - a, j - b, k - c) != own and _label(labels, i + a, j + b, k + c) != own:
            return True
    return False


@compiled
def _vote_plane(labels: Array, vectors: Array, matrix: Array, i: int, out: Array) -> None:
    at, corners, weights = np.empty(3), np.empty(8, labels.dtype), np.empty(8)
    nx, ny, nz = labels.shape
    for j, k in np.ndindex(out.shape[1], out.shape[2]):
        for axis in range(3):
            at[axis] = matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 2] * k + matrix[axis, 3] + _NUDGE
            for c in range(3):
                at[axis] += matrix[axis, 4 + c] * vectors[c, i, j, k]
        x, y, z = at[0] + 0.5, at[1] + 0.5, at[2] + 0.5
        if not (0 <= x < nx and 0 <= y < ny and 0 <= z < nz):
            continue
        nearest = out[i, j, k] = labels[int(x), int(y), int(z)]
        a, b, c = int(x + 0.5) - 1, int(y + 0.5) - 1, int(z + 0.5) - 1
        mixed = False
        for n in range(8):
            corners[n] = _label(labels, a + (n >> 2), b + (n >> 1 & 1), c + (n & 1))
            mixed |= corners[n] != nearest
        # A point, line or sheet would be outvoted from all sides, and vanish.
        if not mixed or _is_thin(labels, int(x), int(y), int(z)):
            continue
        for n in range(8):
            weights[n] = 1 - abs(a + (n >> 2) - at[0])
            weights[n] *= (1 - abs(b + (n >> 1 & 1) - at[1])) * (1 - abs(c + (n & 1) - at[2]))
        most = 0.0
        for n in range(8):
            total = _HEAD_START if corners[n] == nearest else 0.0
            for m in range(8):
                total += weights[m] if corners[m] == corners[n] else 0.0
            if total > most:
                most, out[i, j, k] = total, corners[n]
