"""Solves x + u(x) = y for x, on either side of a sliding surface."""

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor

from slipwarp.geometry.grid import Grid
from slipwarp.geometry.resampling import values_at

_TOLERANCE_MM = 0.005
_STEPS = 20
_CHUNK = 1 << 20
_SEEDS = 1 << 19


class Inverse:
    """Maps moving points back through the (3, X, Y, Z) vectors of a field.

    Newton's method starts from the field's best affine fit. Points for which that start lies across a
    discontinuity start again from the voxels that land nearest. Where no point maps to y, as in a gap, the
    answer is the point that comes closest.
    """

    def __init__(self, vectors_mm: Tensor, grid: Grid) -> None:
        self.vectors_mm, self.grid = vectors_mm, grid
        seed_spacing = (np.prod(grid.extent_mm) / _SEEDS) ** (1 / 3)
        self.seeds = grid.coarsened(seed_spacing).points_mm().reshape(-1, 3)
        self.landings = self._forward(self.seeds)
        self.middle = self.landings.mean(0)
        offsets = np.c_[self.landings - self.middle, np.ones(len(self.seeds))]
        self.fit = np.linalg.lstsq(offsets, self.seeds - self.landings, rcond=None)[0]
        self.tree: KDTree | None = None

    def __call__(self, points_mm: np.ndarray) -> np.ndarray:
        targets = points_mm.reshape(-1, 3)
        parts = np.array_split(targets, len(targets) // _CHUNK + 1)
        return np.concatenate([self._solve(part) for part in parts]).reshape(points_mm.shape)

    def _forward(self, points: np.ndarray) -> np.ndarray:
        return points + values_at(self.vectors_mm, self.grid, points)

    def _solve(self, targets: np.ndarray) -> np.ndarray:
        points, errors = self._newton(targets + (targets - self.middle) @ self.fit[:3] + self.fit[3], targets)
        for rank in (1, 2, 5):
            stuck = np.flatnonzero(errors > _TOLERANCE_MM)
            if len(stuck) == 0 or rank > len(self.seeds):
                break
            self.tree = self.tree or KDTree(self.landings, balanced_tree=False)
            starts = self.seeds[self.tree.query(targets[stuck], k=[rank], workers=-1)[1][:, 0]]
            retried, new_errors = self._newton(starts, targets[stuck])
            better = new_errors < errors[stuck]
            points[stuck[better]], errors[stuck[better]] = retried[better], new_errors[better]
        return points

    def _newton(self, points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        misses = self._forward(points) - targets
        errors, damping = np.linalg.norm(misses, axis=1), np.ones(len(points))
        probe = 0.05 * self.grid.spacing_mm.min()
        for _ in range(_STEPS):
            active = np.flatnonzero((errors > _TOLERANCE_MM) & (damping > 0.01))
            if len(active) == 0:
                break
            x, miss = points[active], misses[active]
            a, b, c = ((self._forward(x + probe * axis) - targets[active] - miss) / probe for axis in np.eye(3))
            cofactors = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], axis=1)
            determinant = np.einsum("ni,ni->n", a, cofactors[:, 0])
            determinant = np.copysign(np.maximum(np.abs(determinant), 1e-3), determinant)
            x = x - np.einsum("nij,nj->ni", cofactors, miss) * (damping[active] / determinant)[:, None]
            miss = self._forward(x) - targets[active]
            error = np.linalg.norm(miss, axis=1)
            better = error < errors[active]
            kept = active[better]
            points[kept], misses[kept], errors[kept] = x[better], miss[better], error[better]
            damping[active] = np.where(better, np.minimum(2 * damping[active], 1), damping[active] / 3)
        return points, errors
