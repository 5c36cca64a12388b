"""Smooth random volumes."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry import Grid
from slipwarp.geometry.resampling import rescale

Random = np.random.RandomState
"""The generator of MONAI's random transforms."""


def white_noise(shape: tuple[int, ...], random: Random) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(random.randint(2**31))))


def smooth_noise(channels: int, grid: Grid, cell_mm: float, random: Random) -> Tensor:
    """(channels, *grid.shape) with a standard deviation near 1, cubic between independent cells."""
    cells = grid.respaced(cell_mm)
    return 1.3 * rescale(white_noise((channels, *cells.shape), random), cells, grid, cubic=True)
