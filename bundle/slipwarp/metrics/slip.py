"""How much of a known slip across the pleura a field keeps."""

from dataclasses import dataclass

import numpy as np

from slipwarp.anatomy import Cavity, surface_normals
from slipwarp.geometry import Field, Image
from slipwarp.geometry.resampling import values_at


@dataclass(frozen=True)
class Slip:
    """`kept` is 1 for all of the true slip and 0 for none. `gap_mm` is the mean size of gaps and overlaps."""

    true_mm: float
    kept: float
    gap_mm: float


def compare_slip(field: Field, truth: Field, lungs: Image) -> Slip:
    """Compare the fields' jumps between points 1.5 voxels to either side of the lungs' rib-facing surface."""
    lungs = lungs.axial().to("cpu")
    grid = lungs.grid
    normals = surface_normals(lungs, 4.0)
    length = normals.square().sum(0).sqrt()
    surface = (lungs.values > 0.5) & (length > 0.9 * length[lungs.values > 0.5].quantile(0.98))
    surface &= Cavity.around(lungs).depth_mm(grid) < 6
    points = grid.to_world(surface.nonzero().numpy())
    inward = (normals / length)[:, surface].T.numpy() @ grid.direction.T
    step = grid.spacing_mm.max()
    inner, outer = points + step * inward, points - 2 * step * inward

    def jump(of: Field) -> np.ndarray:
        return values_at(of.vectors_mm, of.grid, inner) - values_at(of.vectors_mm, of.grid, outer)

    found, true = jump(field), jump(truth)
    gap = np.abs(((found - true) * inward).sum(1)).mean()
    return Slip(float(np.linalg.norm(true, axis=1).mean()), float((found * true).sum() / (true**2).sum()), float(gap))
