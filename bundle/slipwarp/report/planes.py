"""The slices that a report shows: a few dozen in each plane, on every few voxels of the field."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy import bounding_box
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import resample

PIXELS = 1_500_000
"""In all slices of one plane. It bounds a report's time and size, whatever the scans' size."""
_MOST_SLICES, _MOST_ACROSS = 48, 400
_PIXEL_MM, _MARGIN_MM = 1.4, 12.0
# The axes of `Grid.axial` that give the slice, the row and the column; then the letters at top, right, bottom and left.
_VIEWS = {"Axial": ((0, 1, 2), "ALPR"), "Coronal": ((1, 0, 2), "SLIR"), "Sagittal": ((2, 0, 1), "SPIA")}


@dataclass(frozen=True)
class Plane:
    """A stack of slices. `grid` has the axes of `Grid.axial`, and voxels that are voxels of the field."""

    name: str
    grid: Grid

    @property
    def axes(self) -> tuple[int, int, int]:
        return _VIEWS[self.name][0]

    @property
    def letters(self) -> str:
        return _VIEWS[self.name][1]

    def shown(self, values: Tensor) -> Tensor:
        """On this grid -> (slices, rows, columns), as radiologists look at them: from the feet, front or left."""
        values = values.permute(self.axes)
        return values.flip(1) if self.axes[1] == 0 else values

    def coarse(self, factor: int) -> Grid:
        """The same slices in fewer pixels."""
        shape = np.array(self.grid.shape)
        return self.grid.resized(np.where(np.arange(3) == self.axes[0], shape, -(-shape // factor)))

    def vectors_mm(self, field: Field, offset_mm: np.ndarray | float = 0.0) -> Tensor:
        shift = np.eye(4)
        shift[:3, 3] = offset_mm
        return resample(field.vectors_mm, field.grid, self.grid.moved(shift), nearest=True)

    def determinant(self, field: Field, vectors_mm: Tensor) -> Tensor:
        """`Field.jacobian_determinant` at these voxels alone. It spans the field's own voxels, so it sees folds."""
        edges = field.grid.axial().voxel_edges_mm
        a, b, c = (
            self.vectors_mm(field, edge).sub_(vectors_mm).add_(vectors_mm.new_tensor(edge).view(3, 1, 1, 1))
            for edge in edges.T
        )
        volume = sum(c[i] * (a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2]) for i in range(3))
        return torch.div(volume, np.linalg.det(edges))


def planes_through(body: Image, grid: Grid) -> list[Plane]:
    """Axial, coronal and sagittal slices of `grid`, evenly spread over the body."""
    grid = grid.axial()
    box, tight = (np.array([(s.start, s.stop) for s in bounding_box(body, mm, grid)]).T for mm in (_MARGIN_MM, 0))
    # The last voxel has no neighbour to take a difference to.
    starts, stops = np.minimum(box, np.array(grid.shape) - [[2], [1]])
    steps = np.maximum(np.ceil((stops - starts) / _MOST_ACROSS), np.round(_PIXEL_MM / grid.spacing_mm)).clip(min=1)
    shape = np.ceil((stops - starts) / steps).astype(int)
    planes = []
    for name, ((axis, rows, columns), _) in _VIEWS.items():
        first = min(tight[0, axis], stops[axis] - 1)
        length = max(1, min(tight[1, axis], stops[axis]) - first)
        gap = -(-length // min(_MOST_SLICES, PIXELS // (shape[rows] * shape[columns])))
        along = -(-length // gap), first + (length - 1) % gap // 2, gap
        parts = (np.where(np.arange(3) == axis, *pair) for pair in zip(along, (shape, starts, steps), strict=True))
        planes.append(Plane(name, grid.reindexed(*parts)))
    return planes
