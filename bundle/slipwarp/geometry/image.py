"""A scan, label map or dose grid, with its place in the patient."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from monai.data import MetaTensor
from torch import Tensor

from slipwarp.geometry.grid import RAS_TO_LPS, Grid
from slipwarp.geometry.resampling import permute_space, resample, rescale

AIR_HU = -1024.0


def grid_of(tensor: Tensor, index: int = 0) -> Grid:
    """The grid of a MetaTensor's last three axes, or of one sample of its batch. MONAI's default is 1 mm RAS."""
    if not isinstance(tensor, MetaTensor):
        return Grid(tensor.shape[-3:], RAS_TO_LPS)
    affine = (tensor.affine[index] if tensor.affine.ndim == 3 else tensor.affine).cpu().numpy()
    space = tensor.meta.get("space")
    in_lps = (space[index] if isinstance(space, list) else space) == "LPS"
    return Grid(tensor.shape[-3:], affine if in_lps else RAS_TO_LPS @ affine)


@dataclass(frozen=True, eq=False)
class Image:
    """`values` of shape (X, Y, Z) on `grid`. `name` is what error messages call it.

    `source` tells where an image was read from: its "path" and, for DICOM, its "series", "series_uid" and
    "frame_of_reference_uid". Images made from it do not inherit that.
    """

    values: Tensor
    grid: Grid
    name: str = "image"
    source: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if tuple(self.values.shape) != self.grid.shape:
            raise ValueError(f"Values of shape {tuple(self.values.shape)} do not fit a grid of {self.grid.shape}.")

    def to(self, device: torch.device | str) -> "Image":
        return replace(self, values=self.values.to(device))

    def to_meta_tensor(self) -> MetaTensor:
        """(1, X, Y, Z) with a RAS affine, as MONAI's transforms expect."""
        return MetaTensor(self.values[None], affine=torch.from_numpy(RAS_TO_LPS @ self.grid.affine))

    def axial(self) -> "Image":
        """The same voxels as a stack of axial slices: the axes run to superior, posterior and left."""
        order, flips = self.grid.axial_order()
        values = permute_space(self.values, order)
        return Image((values.flip(flips) if flips else values).contiguous(), self.grid.axial(), self.name)

    def cropped(self, box: tuple[slice, ...]) -> "Image":
        values = self.values[box]
        starts, _, steps = zip(*(part.indices(n) for part, n in zip(box, self.grid.shape, strict=True)), strict=True)
        return Image(values, self.grid.reindexed(values.shape, starts, steps), self.name)

    def resampled(self, grid: Grid, fill: float | None = None, nearest: bool = False) -> "Image":
        """Interpolated on any grid. Beyond this image, voxels get `fill`, or the border's value for None."""
        return Image(resample(self.values[None], self.grid, grid, None, fill, nearest)[0], grid, self.name)

    def rescaled(self, grid: Grid, cubic: bool = False) -> "Image":
        """On a grid with parallel axes, without aliasing."""
        return Image(rescale(self.values, self.grid, grid, cubic), grid, self.name)

    def coarsened(self, spacing_mm: float, cubic: bool = False) -> "Image":
        """Averaged down to about this spacing, along the axes that are finer."""
        grid = self.grid.coarsened(spacing_mm)
        return self if grid.shape == self.grid.shape else self.rescaled(grid, cubic)
