"""One forward pass of a registration network."""

import numpy as np
import torch
from torch import nn

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.scan import Scan
from slipwarp.networks import PyramidNetwork, network_input


class Prediction:
    """Lays the coarsely aligned scans on the network's grid, and reads its field as a `Motion`.

    Args:
        spacing_mm: the voxel size that the network was trained at.
        multiple: its input's sizes must be divisible by this.
    """

    def __init__(self, spacing_mm: float = 2.5, multiple: int = 1) -> None:
        self.spacing_mm, self.multiple = spacing_mm, multiple

    @torch.no_grad()
    def __call__(self, fixed: Scan, moving: Scan, network: nn.Module, motion: Motion) -> Motion:
        grid = self.grid_for(fixed.image.grid)
        source = (
            moving.image.coarsened(self.spacing_mm, cubic=True)
            if moving.image.grid.spacing_mm.min() < 0.6 * self.spacing_mm
            else moving.image
        )
        landing = grid.moved(motion.affine)
        pair = network_input(
            resample(source.values[None], source.grid, landing)[0], fixed.image.rescaled(grid, cubic=True).values
        )
        if not isinstance(network, PyramidNetwork):
            return motion.with_nodes(network(pair[None]), grid)
        lungs = torch.zeros_like(pair[0]) if fixed.lungs is None else fixed.lungs.rescaled(grid).values
        known = _known(fixed, grid) * _known(moving, landing)
        nodes = network.sides(pair[None], torch.stack([lungs, known])[None])[-1][0]
        return motion.with_nodes(nodes, grid.reindexed(nodes.shape[2:], 0, 2))

    def grid_for(self, scan: Grid) -> Grid:
        shape = np.ceil(scan.extent_mm / (self.spacing_mm * self.multiple) - 0.01).astype(int) * self.multiple
        step = self.spacing_mm / scan.spacing_mm
        return scan.reindexed(shape, (np.array(scan.shape) - 1 - (shape - 1) * step) / 2, step)


def _known(scan: Scan, grid: Grid) -> torch.Tensor:
    allowed = scan.allowed or Image(scan.image.values.new_ones(1, 1, 1), scan.image.grid.resized((1, 1, 1)))
    return allowed.resampled(grid, fill=0).values
