"""Carries doses, and sums them."""

from collections.abc import Sequence

import numpy as np
import torch

from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.radiotherapy.route import Route

_MARGIN_MM = 10.0


def summed(route: Route, carried: Sequence[Image], added: Sequence[Image], scale: float, grid: Grid) -> Image:
    """Each voxel takes the dose at the point that it pulls from, and 0 beyond a dose's grid."""
    field = route.field if grid is route.field.grid else route.field.resampled(grid)
    total = torch.zeros(grid.shape)
    for dose in carried:
        warped = field.warp(dose, "other").values
        if dose.values.any() and not warped.any():
            raise InputError(f"Cannot use {dose.name}: all of its dose lies outside the registered scans.")
        total.add_(warped, alpha=scale)
    for dose in added:
        total += as_it_lies(dose, grid)
    return Image(total, grid)


def as_it_lies(dose: Image, grid: Grid) -> torch.Tensor:
    """A dose of the destination scan, on `grid`."""
    values = dose.resampled(grid, fill=0).values
    if dose.values.any() and not values.any():
        raise InputError(f"Cannot add {dose.name}: all of its dose lies outside the output grid. Carry it there first.")
    return values


def dose_grid(route: Route, carried: Sequence[Image], added: Sequence[Image]) -> Grid:
    """The part of the destination that gets dose, in voxels no coarser than any dose's.

    They are whole multiples or fractions of the scan's own, so that sums over several runs are not blurred again.
    """
    scan = route.field.grid.axial()
    ratio = np.min([dose.grid.axial().spacing_mm for dose in (*carried, *added)], axis=0) / scan.spacing_mm
    step = np.where(ratio > 0.999, np.floor(ratio + 1e-3), 1 / np.ceil(1 / ratio - 1e-3))
    reached = [route.push_points(np.concatenate([_probes(dose.grid) for dose in carried]))]
    indices = scan.to_index(np.concatenate([*reached, *(_probes(dose.grid) for dose in added)]))
    margin, last = _MARGIN_MM / scan.spacing_mm, np.array(scan.shape) - 1
    low = np.floor(np.clip(indices.min(0) - margin, 0, last) / step)
    high = np.ceil(np.clip(indices.max(0) + margin, 0, last) / step)
    return scan.reindexed(np.maximum(high - low + 1, 2).astype(int), low * step, step)


def _probes(grid: Grid) -> np.ndarray:
    """A coarse lattice from corner to corner."""
    return grid.reindexed((16, 16, 16), -0.5, np.array(grid.shape) / 15).points_mm().reshape(-1, 3)
