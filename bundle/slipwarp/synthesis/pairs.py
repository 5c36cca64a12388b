"""Pairs of scans whose true motion is known."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from slipwarp.anatomy import Cavity, inside_pleura
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.synthesis.appearance import rescanned, with_mass_kept
from slipwarp.synthesis.breathing import Breathing
from slipwarp.synthesis.noise import Random

_WALL_MARGIN_MM = 3.0  # The cavity is smooth and the pleura is not; all of the lung must move.


@dataclass(frozen=True)
class KnownPair:
    """Two scans on one grid, the field between them, and the fixed scan's lungs."""

    fixed: Image
    moving: Image
    truth: Field
    lungs: Image

    def landmarks(self, count: int = 300) -> tuple[np.ndarray, np.ndarray]:
        """Fixed points spread through the lungs, and where they truly go."""
        voxels = (self.lungs.values > 0.5).nonzero().numpy()
        points = self.lungs.grid.to_world(np.random.default_rng(0).choice(voxels, count))
        return points, self.truth.map_points(points)


def breathe(
    scan: Image, lungs: Image, cavity: Cavity, grid: Grid, random: Random, diaphragm_mm: float, variation: float = 1.0
) -> KnownPair:
    """Make a pair on `grid` from one scan. `variation` scales how differently the two are scanned."""
    cavity = replace(cavity, radii_mm=cavity.radii_mm + _WALL_MARGIN_MM)
    depth = abs(diaphragm_mm)
    wall_mm, uneven_mm = random.uniform(0, 1.5 + 0.06 * depth), random.uniform(0, 1 + 0.1 * depth)
    truth = Breathing(cavity, random, diaphragm_mm, wall_mm, uneven_mm).field(grid, lungs)
    moved = resample(scan.values[None], scan.grid, grid, truth.vectors_mm)[0]
    fixed = Image(with_mass_kept(moved, truth.jacobian_determinant()), grid)
    fixed_lungs = Image(inside_pleura(fixed, truth.warp(lungs, "other")).to(torch.float32), grid)
    moving = scan.resampled(grid)
    return KnownPair(rescanned(fixed, random, variation), rescanned(moving, random, variation), truth, fixed_lungs)
