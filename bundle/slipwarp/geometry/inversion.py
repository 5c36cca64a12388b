"""Solves x + u(x) = y for x, on either side of a sliding surface."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry.grid import Grid
from slipwarp.geometry.resampling import memory_order, permute_space, restore_order, values_at
from slipwarp.kernels import plain
from slipwarp.kernels.inverse import landing_tree, solve


class Inverse:
    """Maps moving points back through the (3, X, Y, Z) vectors of a field, on the CPU.

    Newton's method starts from a neighbour's solution, or from the field's best affine fit. If it ends on the sliding
    surface, in a fold or beyond the grid, every cell that may land on the point is tried for a better solution.
    """

    def __init__(self, vectors_mm: Tensor, grid: Grid) -> None:
        order = memory_order(vectors_mm)
        vectors, grid = (
            permute_space(plain(vectors_mm).detach(), order).cpu().float().contiguous(),
            grid.permuted(order),
        )
        affine = np.ascontiguousarray(grid.affine)
        self._field = vectors, affine, _first_guess(vectors, grid), *landing_tree(vectors, affine)

    def of_points(self, points_mm: np.ndarray) -> np.ndarray:
        """(..., 3) -> (..., 3)."""
        points = torch.tensor(points_mm.reshape(-1, 3).T, dtype=torch.float32).contiguous()[:, None, :, None]
        solve(*self._field, np.zeros((4, 4)), False, points)
        return points.flatten(1).T.double().numpy().reshape(points_mm.shape)

    def on_grid(self, grid: Grid, vectors_mm: Tensor | None = None) -> Tensor:
        """The (3, *grid.shape) vectors that take each voxel, moved first by any `vectors_mm`, to its source."""
        order, flips = grid.axial_order()  # Rows run to the left, so that storage decides nothing in an overlap.
        rows = grid.permuted(order)
        result = torch.zeros(3, *rows.shape)
        if vectors_mm is not None:
            result.copy_(permute_space(vectors_mm.detach(), order))
        solve(*self._field, np.ascontiguousarray(rows.affine), 2 in flips, result)
        return restore_order(result, order)


def _first_guess(vectors_mm: Tensor, grid: Grid) -> np.ndarray:
    """The (3, 4) matrix that best takes moving points to the voxel indices they came from."""
    seeds = grid.resized((9, 9, 9)).points_mm().reshape(-1, 3)
    landings = seeds + values_at(vectors_mm, grid, seeds)
    middle, indices = landings.mean(0), grid.to_index(seeds)
    slopes = np.linalg.lstsq(landings - middle, indices - indices.mean(0), rcond=None)[0].T
    return np.ascontiguousarray(np.c_[slopes, indices.mean(0) - slopes @ middle])
