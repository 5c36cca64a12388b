"""Breathing motion that slides exactly along the chest wall."""

import torch
from torch import Tensor

from slipwarp.anatomy import Cavity
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.field import transform_vectors
from slipwarp.geometry.resampling import resample
from slipwarp.synthesis.noise import Random, smooth_noise

_NOISE_GRID = Grid.regular((56, 40, 48), 10.0, (-275, -195, -235))
_WALL_MM = 8.0


class Breathing:
    """One random breath. Inside the cavity, points move along the wall and keep their share of its radius, so
    the two sides neither gap nor overlap. One smooth deformation then moves both.

    Args:
        diaphragm_mm: how far the lung's base moves up, from fixed to moving. Negative for a breath in.
        wall_mm: the size of the smooth deformation.
        uneven_mm: the size of local departures inside the cavity.
    """

    def __init__(
        self, cavity: Cavity, random: Random, diaphragm_mm: float, wall_mm: float = 1.5, uneven_mm: float = 1.0
    ) -> None:
        self.cavity, self.diaphragm_mm = cavity, diaphragm_mm
        low, high = cavity.lung_heights_mm
        self.middle_mm, self.length_mm = (low + high) / 2, max(high - low, 100.0) * random.uniform(0.7, 0.95)
        self.power, self.lean = random.uniform(1.0, 1.8), random.uniform([0.0, -0.25], [0.45, 0.25]) / 100
        coarse, fine = (smooth_noise(7, _NOISE_GRID, cell_mm, random) for cell_mm in (90, 35))
        self.noise = torch.cat([wall_mm * (coarse + 0.25 * fine)[:3], uneven_mm * (coarse + 0.5 * fine)[3:]])
        # The chest narrows as the diaphragm rises.
        strain = random.normal(0, 0.005 * wall_mm, (3, 3))
        strain[1, 1] -= random.uniform(0, 0.0015) * diaphragm_mm
        self.noise[:3] += transform_vectors(strain, _NOISE_GRID.coordinates_mm())

    def field(self, grid: Grid, lungs: Image | None = None) -> Field:
        """A real pleura is not as smooth as the cavity. Given the lungs, tissue next to the wall stays with it."""
        local = grid.moved(self.cavity.frame())
        start = local.coordinates_mm()
        noise = resample(self.noise, _NOISE_GRID.reindexed(_NOISE_GRID.shape, (self.middle_mm / 10, 0, 0)), local)
        bent = start + noise[:3]
        moved, depth_mm = self._slide(bent, noise[3:])
        slides = depth_mm > 0
        if lungs is not None:
            in_lung = resample(lungs.values[None], lungs.grid.moved(self.cavity.frame()), local, noise[:3])[0] > 0.35
            slides &= in_lung | (depth_mm > _WALL_MM)
        moved = torch.where(slides, moved, bent)
        return Field(transform_vectors(self.cavity.axis.direction, moved - start), grid)

    def _slide(self, points: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Where the points would slide to, and how far inside the wall they are."""
        height, back, left = points
        angle, radius = torch.atan2(left, back), torch.hypot(back, left)
        wall = self.cavity.radius_mm(height, angle)
        share = radius / wall
        descent = ((self.cavity.lung_heights_mm[1] - height) / self.length_mm).clamp(min=0) ** self.power
        descent = descent / (1 + descent**4) ** 0.25
        lean = 1 + self.lean[0] * back + self.lean[1] * left
        new_height = height + descent * self.diaphragm_mm * lean + descent.sqrt() * noise[0]
        # No turning at the spine, where the wall is far from round.
        new_angle = angle + noise[3] / 100 * share**2 * (1 - torch.cos(angle)) / 2
        new_radius = share * self.cavity.radius_mm(new_height, new_angle)
        away_from_wall = (1 - share**2).clamp(min=0)
        new_back = new_radius * torch.cos(new_angle) + away_from_wall * noise[1]
        new_left = new_radius * torch.sin(new_angle) + away_from_wall * noise[2]
        return torch.stack([new_height, new_back, new_left]), wall - radius
