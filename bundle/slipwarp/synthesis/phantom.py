"""A breathing torso, defined at every point, so that any grid samples it exactly."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy import Cavity
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.kernels import blur
from slipwarp.synthesis.breathing import Breathing
from slipwarp.synthesis.noise import smooth_noise, white_noise
from slipwarp.synthesis.pairs import KnownPair

_BOX = Grid.regular((100, 80, 110), 3.0, (-163.5, -118.5, -148.5), np.eye(3)[::-1])
_APEX_MM, _BASE_MM = 120.0, -95.0
ORGANS = ("lung", "liver", "kidney", "pancreas", "spleen")
# Centre (left, posterior, superior) and half-axes in mm, and HU.
_ABDOMEN = {
    "liver": ((-55, -5, -70), (70, 70, 62), 95),
    "spleen": ((80, 25, -80), (28, 36, 40), 80),
    "pancreas": ((35, -15, -110), (40, 13, 13), 60),
    "kidney": ((62, 40, -135), (23, 23, 36), 170),
}


class Phantom:
    """A torso with lungs and their vessels, heart, ribs, spine and abdominal organs. Each seed is a patient."""

    def __init__(self, seed: int = 0, diaphragm_mm: float = 18.0) -> None:
        random = np.random.RandomState(seed)
        self.seed, self.size = seed, random.uniform(0.93, 1.03, 2).tolist()
        self.texture = torch.cat([smooth_noise(2, _BOX, 16, random), smooth_noise(1, _BOX, 9, random)])
        self.organ_shifts = random.normal(0, 4, (len(_ABDOMEN), 3))
        height, angle = torch.arange(-200.0, 201, 2)[:, None], torch.linspace(-np.pi, np.pi, 73)
        ellipse = ((angle.cos() / (85 * self.size[0])) ** 2 + (angle.sin() / (125 * self.size[1])) ** 2).rsqrt()
        dome = (1 - ((height - 10) / (_APEX_MM - 5)).clamp(0, 1) ** 3).clamp(min=0.01).sqrt()
        radii = (ellipse - 35 * torch.exp(-((angle / 0.3) ** 2))) * dome
        axis = Grid.regular((len(height), 1, 1), 2.0, (0, 0, -200), _BOX.direction)
        self.cavity = Cavity(radii, axis, (_BASE_MM + 200, _APEX_MM + 200))
        self.breathing = Breathing(self.cavity, random, diaphragm_mm)

    def scan(self, grid: Grid | float = 2.0, field: Field | None = None) -> Image:
        """The CT on a grid, or at a spacing; with a field on that grid, as seen through it."""
        return self._draw(self.grid(grid), field)[0]

    def labels(self, grid: Grid | float = 2.0, field: Field | None = None) -> Image:
        """Organ i of `ORGANS` has the value i + 1."""
        return self._draw(self.grid(grid), field)[1]

    def pair(self, grid: Grid | float = 2.0, noise_hu: float = 10.0) -> KnownPair:
        """Inhale as the fixed scan and exhale as the moving one, each with its own noise."""
        grid, random = self.grid(grid), np.random.RandomState(self.seed)
        truth = self.breathing.field(grid)
        inhale, labels = self._draw(grid, truth)
        fixed, moving = (
            Image(s.values + noise_hu * white_noise(grid.shape, random), grid) for s in (inhale, self.scan(grid))
        )
        return KnownPair(fixed, moving, truth, Image((labels.values == 1).float(), grid))

    @staticmethod
    def grid(grid: Grid | float) -> Grid:
        return grid if isinstance(grid, Grid) else _BOX.respaced(grid)

    def _draw(self, grid: Grid, field: Field | None) -> tuple[Image, Image]:
        shift = None if field is None else field.vectors_mm
        points = grid.coordinates_mm() if shift is None else grid.coordinates_mm() + shift
        first, second, grain = resample(self.texture, _BOX, grid, shift)
        left, back, up = points
        angle = torch.atan2(left, back)
        depth = self.cavity.radius_mm(up + 200, angle) - torch.hypot(left, back)
        hu, labels = torch.full(grid.shape, -1000.0), torch.zeros(grid.shape, dtype=torch.uint8)

        def paint(inside_mm: Tensor, value: Tensor | float, organ: str | None = None) -> None:
            hu.lerp_(torch.as_tensor(value).expand_as(hu).float(), torch.sigmoid(inside_mm / 0.6))
            labels[inside_mm > 0] = 0 if organ is None else ORGANS.index(organ) + 1

        def ellipsoid(centre: object, half_axes: tuple[float, ...]) -> Tensor:
            offsets = points - torch.tensor(centre, dtype=torch.float32).view(3, 1, 1, 1)
            return min(half_axes) * (1 - (offsets / torch.tensor(half_axes).view(3, 1, 1, 1)).square().sum(0).sqrt())

        skin = ellipsoid((0, 0, -20), (157 * self.size[1], 113 * self.size[0], 600))
        paint(skin, -100 + 12 * grain)
        paint(skin - 9, -20 + 70 * torch.tanh(2 * first) + 12 * grain)
        rib = 6 - ((up - 25 * angle.cos() + 0.02 * up**2 / 10) % 24 - 12).abs()
        paint(torch.minimum(torch.minimum(rib, 4 - (depth + 8).abs()), skin - 10), 550 + 60 * grain)
        spine = 18 - torch.hypot(left, back - 85 * self.size[0] + 14)
        paint(torch.minimum(spine, -depth), 250 + 150 * torch.tanh(3 * torch.sin(up / 4.2) + 2) + 40 * grain)
        paint(depth, -60 + 50 * torch.tanh(2 * second) + 15 * grain)
        diaphragm = -28 - 0.008 * ((left.abs() - 55) ** 2 + (back + 5) ** 2) - 0.06 * left
        for (organ, (centre, half_axes, value)), moved in zip(_ABDOMEN.items(), self.organ_shifts, strict=True):
            inside = ellipsoid((centre + moved).tolist(), half_axes)
            if organ == "kidney":
                inside = torch.maximum(
                    inside, ellipsoid((np.array(centre) * (-1, 1, 1.05) + moved).tolist(), half_axes)
                )
            paint(torch.minimum(inside, torch.minimum(depth, diaphragm - up)), value + 15 * grain, organ)
        mediastinum = torch.maximum(14 - left.abs(), ellipsoid((18, -30, -5), (52, 44, 52)))
        paint(torch.minimum(torch.minimum(depth, mediastinum), up - diaphragm), 45 + 25 * first + 10 * grain)
        # Two smooth volumes are both near zero along curves, which serve as vessels.
        vessels = 650 * torch.exp(-(first**2 + second**2) / 0.12)
        lung = torch.minimum(torch.minimum(depth, -mediastinum), up - diaphragm.clamp(min=_BASE_MM))
        paint(lung, -850 + vessels + 25 * grain, "lung")
        return Image(blur(hu, 1.0 / grid.spacing_mm), grid, "the phantom"), Image(labels, grid)
