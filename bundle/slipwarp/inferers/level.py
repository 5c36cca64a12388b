"""A pair of scans at one resolution."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import sampling_matrix
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import sample


@dataclass(frozen=True)
class Level:
    """Reads the moving scan at affine(x + u(x)) for each voxel x of the fixed one."""

    fixed: Image
    moving: Image
    fixed_weight: Tensor
    moving_allowed: Tensor

    @classmethod
    def at(cls, fixed: Scan, moving: Scan, spacing_mm: float) -> "Level":
        a, b = (scan.image.coarsened(spacing_mm) for scan in (fixed, moving))
        # Linear interpolation between thick slices favours whole-slice shifts, so cubic slices go between them.
        factor = 1 + (b.grid.spacing_mm > 1.5 * spacing_mm)
        if factor.max() > 1:
            b = b.rescaled(b.grid.reindexed((np.array(b.grid.shape) - 1) * factor + 1, 0, 1 / factor), cubic=True)
        allowed = torch.ones_like(b.values) if moving.allowed is None else moving.allowed.rescaled(b.grid).values > 0.9
        return cls(a, b, fixed.weight(a.grid), allowed)

    def matrix(self, affine: np.ndarray, unit_grid: Grid | None = None) -> Tensor:
        """For `warp` and `weight`, when displacements are in voxels of `unit_grid`, or else in LPS mm."""
        units = affine[:3, :3] @ (np.eye(3) if unit_grid is None else unit_grid.voxel_edges_mm)
        return sampling_matrix(self.moving.grid, self.fixed.grid.moved(affine), units).to(self.fixed.values)

    def warp(self, displacements: Tensor, matrix: Tensor) -> Tensor:
        return sample(self.moving.values[None, None], displacements[None], matrix)

    def weight(self, displacements: Tensor, matrix: Tensor) -> Tensor:
        """The fixed scan's weights, less what lands outside the moving scan or its mask."""
        landed = sample(self.moving_allowed[None, None], displacements.detach()[None], matrix, fill=0)
        return self.fixed_weight * landed
