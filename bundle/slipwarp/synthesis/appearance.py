"""The ways in which two CT scans of the same anatomy differ."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry import AIR_HU, Image
from slipwarp.kernels import blur
from slipwarp.synthesis.noise import Random, smooth_noise, white_noise


def with_mass_kept(hu: Tensor, jacobian: Tensor) -> Tensor:
    """Lung that takes more room is less dense. `jacobian` is its volume before over its volume now."""
    air_share = ((-300 - hu) / 400).clamp(0, 1)
    return hu + air_share * (hu + 1000).clamp(min=0) * (blur(jacobian.clamp(0.5, 2), 2.0) - 1)


def rescanned(ct: Image, random: Random, strength: float = 1.0) -> Image:
    """With another scan's contrast, sharpness, slice thickness, breathing artefacts and noise. Axial slices."""
    hu, grid = ct.values, ct.grid
    enhancement = strength * random.uniform(-0.3, 0.8) * (1 + 0.5 * smooth_noise(1, grid, 60, random)[0])
    hu = hu + enhancement * hu.clamp(0, 200) + strength * 12 * smooth_noise(1, grid, 25, random)[0]
    if random.rand() < 0.25 * strength:  # A 4D-CT slab from the wrong moment of the breath.
        start, shift = random.randint(len(hu)), random.choice([-1, 1])
        slab = torch.arange(start, min(len(hu), start + random.randint(3, 10)))
        hu[slab] = hu[(slab + shift).clamp(0, len(hu) - 1)]
    sigma_mm = strength * random.uniform(0, 1.3) * np.array([random.uniform(1, 2.2), 1, 1])
    image = Image(blur(hu, sigma_mm / grid.spacing_mm), grid)
    if random.rand() < 0.15 * strength:  # Coarse voxels, taken without averaging.
        image = image.resampled(grid.coarsened(random.uniform(3.5, 6))).rescaled(grid, cubic=True)
    noise = blur(white_noise(grid.shape, random), random.uniform(0.3, 0.9))
    hu = image.values + noise * (strength * random.uniform(3, 30) / noise.std())
    return Image(hu.clamp(min=AIR_HU), grid, ct.name)


def in_another_phase(hu: Tensor, random: Random) -> Tensor:
    """Through a random curve, as from another contrast phase or build. It sees no labels, so it cannot leak them."""
    gain = np.exp(random.uniform(np.log(0.15), np.log(1.8)))
    fat, muscle = random.normal(-95, 12) + (random.rand() < 0.3) * random.uniform(0, 70), random.normal(42, 12)
    parenchyma = muscle + 70 * gain * random.uniform(0.6, 1.4)
    vessel = parenchyma + 90 * gain * random.uniform(0.4, 1.6)
    knots = [-1024, -250, -100, 40, 110, 200, 450, 1000]
    curve = np.interp(
        np.arange(-1024, 1001), knots, [-1024, -250, fat, muscle, parenchyma, vessel, max(450, vessel), 1000]
    )
    return torch.from_numpy(curve).to(hu).take((hu.clamp(-1024, 1000) + 1024.5).long())
