"""One forward pass of a registration network."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import precise
from slipwarp.networks import DecompositionNetwork, PyramidNetwork, network_input


class Prediction:
    """Lays the coarsely aligned scans on the network's grid, and reads its field as a `Motion`.

    Args:
        spacing_mm: the voxel size that the network was trained at.
        multiple: the network's input sizes must be divisible by this.
        shape: in place of a spacing, the slices, rows and columns that every fixed scan is stretched to.
    """

    def __init__(self, spacing_mm: float = 2.5, multiple: int = 1, shape: Sequence[int] | None = None) -> None:
        self.spacing_mm, self.multiple, self.shape = spacing_mm, multiple, shape

    @torch.no_grad()
    def __call__(self, fixed: Scan, moving: Scan, network: nn.Module, motion: Motion) -> dict[str, Motion]:
        """The motion after each of the network's blocks. Most networks are one block."""
        grid = self.grid_for(fixed.image.grid)
        image, masks = (tensor[None] for tensor in self.inputs(fixed, moving, motion.affine, grid))
        if isinstance(network, PyramidNetwork):
            nodes = network.sides(image, masks)[-1][0]
            return {"network": motion.with_nodes(nodes, grid.reindexed(nodes.shape[2:], 0, 2))}
        if not isinstance(network, DecompositionNetwork):
            return {"network": motion.with_nodes(precise(network(image)), grid)}
        places = (moving, grid.moved(motion.affine)), (fixed, grid)
        maps = [scan.maps.resampled(place) for scan, place in places if scan.maps is not None]
        known = torch.stack([known_voxels(*place) for place in places])
        totals = network.chain(image, torch.stack(maps)[None] if maps else None, known[None])
        return {name: motion.with_nodes(total, grid) for name, total in totals.items()}

    def grid_for(self, scan: Grid) -> Grid:
        if self.shape is not None:
            return scan.resized(self.shape)
        shape = np.ceil(scan.extent_mm / (self.spacing_mm * self.multiple) - 0.01).astype(int) * self.multiple
        step = self.spacing_mm / scan.spacing_mm
        shape = np.maximum(shape, 2)
        return scan.reindexed(shape, (np.array(scan.shape) - 1 - (shape - 1) * step) / 2, step)

    def inputs(self, fixed: Scan, moving: Scan, affine: np.ndarray, grid: Grid) -> tuple[Tensor, Tensor]:
        """On a grid with the fixed scan's axes: the network's input, and masks of the lungs and of what is known."""
        first, second = (
            scan.image.rescaled(self.grid_for(scan.image.grid), cubic=True).resampled(place).values
            for scan, place in ((fixed, grid), (moving, grid.moved(affine)))
        )
        lungs = torch.zeros_like(first) if fixed.lungs is None else fixed.lungs.rescaled(grid).values
        known = known_voxels(fixed, grid) * known_voxels(moving, grid.moved(affine))
        return network_input(second, first), torch.stack([lungs, known])


def known_voxels(scan: Scan, grid: Grid, vectors_mm: Tensor | None = None) -> Tensor:
    """1 where `grid`, moved by any vectors, lies in the scan and its mask, else 0."""
    allowed = scan.allowed or Image(scan.image.values.new_ones(1, 1, 1), scan.image.grid.resized((1, 1, 1)))
    return resample(allowed.values[None], allowed.grid, grid, vectors_mm, fill=0)[0]
