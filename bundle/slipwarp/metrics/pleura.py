"""How far a field lets the lungs slip along the chest wall, which needs no ground truth."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from slipwarp.anatomy import Cavity, surface_normals
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import values_at

_MASK_SPACING_MM = 3.0
_NEAREST_PROBE_MM = 5.0  # The mask's edge and the field's may differ by a voxel.
_WALL_DEPTH_MM = 6.0
_AIRWAY_MM2 = 1500.0  # A slice with less lung than this shows the trachea, or a tip too small to have a wall.


@dataclass(frozen=True)
class PleuralSlip:
    """The field's jump at (N, 3) fixed points on the lungs' rib-facing surface.

    `slip_mm` is its length along the surface. `gap_mm` is its part across: positive for a gap, negative for overlap.
    """

    points_mm: np.ndarray
    slip_mm: np.ndarray
    gap_mm: np.ndarray

    def figures(self) -> dict[str, float]:
        """Empty if there is no such surface."""
        if not len(self.slip_mm):
            return {}
        return {
            "slip_mean_mm": float(self.slip_mm.mean()),
            "slip_p95_mm": float(np.percentile(self.slip_mm, 95)),
            "slip_gap_mm": float(np.abs(self.gap_mm).mean()),
        }

    def image(self, grid: Grid, width_mm: float = 8.0) -> Image:
        """A map for display: the mean slip of the surface points in a cube of this width about each voxel, else 0."""
        indices = np.round(grid.to_index(self.points_mm)).astype(int)
        inside = ((indices >= 0) & (indices < grid.shape)).all(1)
        sums = np.zeros((2, *grid.shape), np.float32)
        np.add.at(sums[0], tuple(indices[inside].T), self.slip_mm[inside])
        np.add.at(sums[1], tuple(indices[inside].T), 1)
        size = 2 * (width_mm / 2 // grid.spacing_mm).astype(int) + 1
        slip, count = ndimage.uniform_filter(sums, (1, *size), mode="constant") * np.float32(size.prod())
        return Image(torch.from_numpy(np.where(count > 0.5, slip / np.maximum(count, 0.5), 0)), grid, "the slip")


def slip_at_pleura(field: Field, lungs: Image) -> PleuralSlip:
    """From the fixed scan's lung mask, on any grid.

    Each side's motion is extended in a straight line to the surface from two depths, so an affine field has no slip.
    """
    lungs = Image(lungs.values.cpu().float(), lungs.grid).axial().coarsened(_MASK_SPACING_MM)
    grid, mask = lungs.grid, (lungs.values > 0.5).numpy()
    if not mask.any():
        return PleuralSlip(np.empty((0, 3)), np.empty(0), np.empty(0))
    surface = torch.from_numpy(mask & ~ndimage.binary_erosion(mask, border_value=1))
    surface[mask.sum((1, 2)) * grid.spacing_mm[1:].prod() < _AIRWAY_MM2] = False
    normals = surface_normals(lungs, 4.0)
    surface &= (Cavity.around(lungs).depth_mm(grid) < _WALL_DEPTH_MM) & normals.any(0)
    inward = torch.nn.functional.normalize(normals[:, surface], dim=0).T.numpy() @ grid.direction.T
    # The outermost voxels lie half a voxel inside the surface.
    points = (
        grid.to_world(surface.nonzero().numpy()) - inward * np.abs(inward @ grid.voxel_edges_mm).max(1)[:, None] / 2
    )
    probe = inward * max(_NEAREST_PROBE_MM, 1.5 * field.grid.spacing_mm.max())
    probes = points + np.reshape([1, 2, -1, -2], (4, 1, 1)) * probe
    jump = np.tensordot([2, -1, -2, 1], values_at(field.vectors_mm, field.grid, probes), 1)
    gap = (jump * inward).sum(1)
    return PleuralSlip(points, np.linalg.norm(jump - gap[:, None] * inward, axis=1), gap)
