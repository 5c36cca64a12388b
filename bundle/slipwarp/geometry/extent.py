"""The box that a grid covers."""

import numpy as np

from slipwarp.geometry.grid import Grid


def contains(grid: Grid, points_mm: np.ndarray) -> np.ndarray:
    """Which of (..., 3) points lie within its voxels."""
    shape = np.array(grid.shape)
    return (np.abs(grid.to_index(points_mm) - (shape - 1) / 2) <= shape / 2 + 1e-3).all(-1)


def spread_points(grid: Grid) -> np.ndarray:
    """Up to 33 points along each axis, from the first voxel to the last: (N, 3)."""
    axes = np.meshgrid(*(np.linspace(0, n - 1, min(n, 33)) for n in grid.shape), indexing="ij")
    return grid.to_world(np.stack(axes, -1).reshape(-1, 3))
