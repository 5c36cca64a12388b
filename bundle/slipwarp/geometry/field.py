"""A displacement field in ITK's convention."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from slipwarp.geometry.grid import Grid, linear_in_index
from slipwarp.geometry.image import AIR_HU, Image
from slipwarp.geometry.inversion import Inverse
from slipwarp.geometry.resampling import (
    memory_order,
    permute_space,
    resample,
    restore_order,
    sampling_matrix,
    values_at,
)
from slipwarp.kernels import jacobian_determinant, plain, precise
from slipwarp.kernels.voting import vote

Kind = Literal["ct", "labels", "other"]
_SLAB = 16


def transform_vectors(matrix: np.ndarray, vectors: Tensor) -> Tensor:
    """A 3x3 matrix times each vector of (..., 3, X, Y, Z)."""
    vectors = precise(vectors)
    with torch.autocast(vectors.device.type, enabled=False):
        return (torch.from_numpy(np.array(matrix)).to(vectors) @ vectors.flatten(-3)).view(vectors.shape)


def affine_vectors(transform: Tensor, grid: Grid) -> Tensor:
    """The (3, X, Y, Z) displacements of a 4x4 transform of LPS mm, differentiable in the transform."""
    steps = (transform - torch.eye(4).to(transform)) @ torch.from_numpy(grid.affine).to(transform)
    return linear_in_index(steps, grid.shape)


@dataclass(frozen=True, eq=False)
class Field:
    """(3, X, Y, Z) vectors in LPS mm on the fixed grid: fixed point + vector = moving point.

    Between voxels it is linear, and beyond the grid it repeats its border.
    """

    vectors_mm: Tensor
    grid: Grid

    def __post_init__(self) -> None:
        if tuple(self.vectors_mm.shape) != (3, *self.grid.shape):
            raise ValueError(f"Vectors of shape {tuple(self.vectors_mm.shape)} do not fit a grid of {self.grid.shape}.")

    @classmethod
    def from_affine(cls, transform: ArrayLike, grid: Grid) -> "Field":
        """From a 4x4 matrix that takes fixed points to moving points, in LPS mm."""
        return cls(affine_vectors(torch.from_numpy(np.array(transform, np.float64)), grid), grid)

    @classmethod
    def from_ddf(cls, ddf_voxels: Tensor, grid: Grid) -> "Field":
        """From MONAI's convention: (3, X, Y, Z) in voxels, channel i along array axis i."""
        return cls(transform_vectors(grid.voxel_edges_mm, ddf_voxels), grid)

    def to(self, device: torch.device | str) -> "Field":
        return Field(self.vectors_mm.to(device), self.grid)

    def ddf_voxels(self) -> Tensor:
        """In MONAI's convention, for a moving image on the same grid."""
        return transform_vectors(np.linalg.inv(self.grid.voxel_edges_mm), self.vectors_mm)

    def warp(self, moving: Image, kind: Kind = "ct", fill: float | None = None) -> Image:
        """Pull an image from any grid onto this one.

        Labels take the nearest voxel and keep their type. Beyond the image, voxels get `fill`: by default air for
        CT and 0 for the rest.
        """
        if kind not in ("ct", "labels", "other"):
            raise ValueError(f"kind must be 'ct', 'labels' or 'other', not {kind!r}.")
        values, labels = moving.values.to(self.vectors_mm.device), kind == "labels"
        if labels and values.element_size() > 2 and values.double().abs().max() >= 2**23:
            values = values.double()  # float32 would round such label numbers.
        fill = fill if fill is not None else AIR_HU if kind == "ct" else 0
        warped = resample(values[None], moving.grid, self.grid, self.vectors_mm, fill, labels)
        return Image(warped[0].to(moving.values.dtype) if labels else warped[0], self.grid, moving.name)

    def warp_labels(self, labels: Image, fill: int = 0) -> Image:
        """Pull a label map or mask with smooth edges: each voxel gets the label with the most trilinear weight.

        Parts that are one voxel thin take the nearest voxel, and so are kept.
        """
        inner, outer = memory_order(labels.values), memory_order(self.vectors_mm)
        values = permute_space(plain(labels.values), inner).cpu().contiguous()
        vectors = permute_space(plain(self.vectors_mm), outer).cpu().float().contiguous()
        warped = values.new_full(vectors.shape[1:], fill)
        vote(
            values,
            vectors,
            sampling_matrix(labels.grid.permuted(inner), self.grid.permuted(outer)).contiguous(),
            warped,
        )
        return Image(restore_order(warped, outer).to(self.vectors_mm.device), self.grid, labels.name)

    def map_points(self, points_mm: ArrayLike, inverse: bool = False) -> np.ndarray:
        """Carry (..., 3) fixed points to the moving scan, or moving points back with `inverse`."""
        points = np.array(points_mm, np.float64)
        if inverse:
            return Inverse(self.vectors_mm, self.grid).of_points(points)
        return points + values_at(self.vectors_mm, self.grid, points)

    def compose(self, then: "Field", inverse: bool = False) -> "Field":
        """The field that moves points by this field and then by `then`, or with `inverse` back through `then`."""
        if inverse:
            vectors = Inverse(then.vectors_mm, then.grid).on_grid(self.grid, self.vectors_mm)
            return Field(vectors.to(self.vectors_mm.device), self.grid)
        second = resample(then.vectors_mm.to(self.vectors_mm), then.grid, self.grid, self.vectors_mm)
        return Field(second.add_(self.vectors_mm), self.grid)

    def then_linear(self, transform: np.ndarray) -> "Field":
        """The field that moves points by this field and then by a 4x4 matrix in LPS mm."""
        vectors = transform_vectors(transform[:3, :3], self.vectors_mm)
        return Field(vectors.add_(Field.from_affine(transform, self.grid).vectors_mm.to(vectors.device)), self.grid)

    def invert(self, grid: Grid | None = None) -> "Field":
        """The field from moving to fixed, on `grid`: usually the moving scan's, by default this field's."""
        grid = grid or self.grid
        return Field(Inverse(self.vectors_mm, self.grid).on_grid(grid).to(self.vectors_mm.device), grid)

    def resampled(self, grid: Grid) -> "Field":
        return Field(resample(self.vectors_mm, self.grid, grid), grid)

    def jacobian_determinant(self) -> Tensor:
        """Moving volume over fixed volume: (X, Y, Z). Not positive where it folds.

        Differences run forward to left, posterior and superior, whichever way the axes are stored.
        """
        order = memory_order(self.vectors_mm)
        vectors, grid = permute_space(self.vectors_mm, order)[None], self.grid.permuted(order)
        axial, backward = grid.axial_order()
        flips = [axial[axis] - 3 for axis in backward]
        edges = torch.tensor(grid.voxel_edges_mm)
        edges[:, flips] *= -1
        if not flips:
            return restore_order(jacobian_determinant(vectors, edges)[0], order)
        result = precise(vectors[:, :0]).new_empty(grid.shape)
        for start in range(0, len(result), _SLAB):  # Flipping copies, and a whole field may take gigabytes.
            halo = min(start, 1)
            slab = jacobian_determinant(vectors[:, :, start - halo : start + _SLAB + 1].flip(flips), edges)
            result[start : start + _SLAB] = slab[0].flip(flips)[halo : halo + _SLAB]
        return restore_order(result, order)
