"""The inside of the rib cage, in which the lungs, mediastinum and diaphragm move together."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slipwarp.anatomy.rays import ANGLES, reach_of
from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import look_up

_VERTEBRA_DEPTH_MM = 45.0


@dataclass(frozen=True)
class Cavity:
    """The radius of the inner chest wall about a head-to-foot axis, for each slice and angle.

    Attributes:
        radii_mm: (slices, angles + 1), from angle -pi to pi. Angle 0 is posterior and pi / 2 is left.
        axis: one voxel of the lung mask's grid for each slice, on the axis.
        lung_heights_mm: of the lungs' lowest and highest points, along the axis from its first voxel.
    """

    radii_mm: Tensor
    axis: Grid
    lung_heights_mm: tuple[float, float]

    @classmethod
    def around(cls, lungs: Image) -> "Cavity":
        """From a mask in axial slices. Below the lungs, the wall goes straight down."""
        reach, axis = reach_of(lungs)
        reach = np.maximum.accumulate(reach[::-1])[::-1]
        # The lungs leave gaps at the sternum, which is bridged, and at the spine, which is only partly.
        bridged = ndimage.grey_closing(reach, (1, len(ANGLES) // 6 + 1), mode="wrap")
        reach = np.where(np.abs(ANGLES) < np.pi / 4, np.maximum(reach, bridged - _VERTEBRA_DEPTH_MM), bridged)
        reach = ndimage.gaussian_filter(reach, (4 / axis.spacing_mm[0], 0.7), mode=("nearest", "wrap"))
        heights = np.flatnonzero(lungs.values.amax((1, 2)).cpu() > 0.5)[[0, -1]] * axis.spacing_mm[0]
        return cls(torch.from_numpy(np.c_[reach, reach[:, 0]]).float(), axis, tuple(heights.tolist()))

    def frame(self) -> np.ndarray:
        """The 4x4 transform from LPS mm to (height, posterior, left) mm about the axis."""
        return np.linalg.inv(Grid.regular((1, 1, 1), 1.0, self.axis.origin_mm, self.axis.direction).affine)

    def radius_mm(self, height_mm: Tensor, angle: Tensor) -> Tensor:
        """The wall's radius, for two (X, Y, Z) tensors."""
        column = (angle + math.pi) % (2 * math.pi) * (len(ANGLES) / (2 * math.pi))
        places = torch.stack([torch.zeros_like(column), height_mm / self.axis.spacing_mm[0], column])
        return look_up(self.radii_mm.to(places)[None, None], places)[0]

    def depth_mm(self, grid: Grid) -> Tensor:
        """How far inside the wall each voxel lies, along its ray from the axis."""
        height, back, left = grid.moved(self.frame()).coordinates_mm()
        return self.radius_mm(height, torch.atan2(left, back)) - torch.hypot(back, left)
