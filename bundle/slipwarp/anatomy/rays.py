"""The lungs as seen from a head-to-foot axis through their centre."""

import numpy as np
import torch
from scipy import ndimage

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import look_up

ANGLES = np.linspace(-np.pi, np.pi, 72, endpoint=False)
"""0 is posterior and pi / 2 is left."""

_STEP_MM = 3.0


def reach_of(lungs: Image) -> tuple[np.ndarray, Grid]:
    """For a mask in axial slices: how far out it reaches in mm, (slices, angles), and the axis, a voxel a slice."""
    grid, mask = lungs.grid, lungs.values.cpu().float()
    centre = ndimage.center_of_mass(mask.sum(0).numpy())
    radii = np.arange(0, 220, _STEP_MM)
    rays = np.stack([np.cos(ANGLES), np.sin(ANGLES)], -1)[:, None] * radii[:, None] / grid.spacing_mm[1:] + centre
    places = torch.empty(3, len(mask), *rays.shape[:2])
    places[0], places[1:] = torch.arange(len(mask)).view(-1, 1, 1), torch.from_numpy(rays).movedim(-1, 0)[:, None]
    reach = ((look_up(mask[None], places)[0] > 0.5) * torch.from_numpy(radii).float()).amax(-1)
    return reach.double().numpy() + _STEP_MM / 2, grid.reindexed((len(mask), 1, 1), (0, *centre))


def polar_pixels(grid: Grid, axis: Grid) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of a slice: its distance from the axis in mm, and the index of the nearest angle."""
    offsets = grid.reindexed((1, *grid.shape[1:])).points_mm()[0] - axis.origin_mm
    back, left = np.moveaxis(offsets @ axis.direction[:, 1:], -1, 0)
    turns = (np.arctan2(left, back) + np.pi) / (2 * np.pi)
    return np.hypot(back, left), np.round(turns * len(ANGLES)).astype(int) % len(ANGLES)
