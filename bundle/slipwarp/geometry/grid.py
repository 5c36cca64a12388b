"""Where voxels lie in the patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from slipwarp.kernels.scripting import Shape

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Takes the affines of nibabel and MONAI to ours, and ours back to theirs."""


def linear_in_index(matrix: Tensor, shape: Shape) -> Tensor:
    """matrix[:3] @ (i, j, k, 1) at every voxel: (3, *shape), float32."""
    rows = matrix[:3].float()
    x, y, z = [rows[:, axis, None] * torch.arange(n, device=rows.device) for axis, n in enumerate(shape)]
    return ((x + rows[:, 3:])[:, :, None] + y[:, None, :])[..., None] + z[:, None, None, :]


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the 4x4 affine from voxel indices to LPS millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(n) for n in self.shape))
        object.__setattr__(self, "affine", np.array(self.affine, np.float64))
        if len(self.shape) != 3 or min(self.shape) < 1 or self.affine.shape != (4, 4):
            raise ValueError(f"a grid needs three sizes and a 4x4 affine, not {self.shape} and {self.affine.shape}")
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.voxel_edges_mm) < 3:
            raise ValueError("the voxel size or orientation is zero or not a number")

    @classmethod
    def regular(
        cls,
        shape: Sequence[int],
        spacing_mm: ArrayLike = 1.0,
        origin_mm: ArrayLike = 0.0,
        direction: ArrayLike | None = None,
    ) -> "Grid":
        """From ITK's terms: the origin is the first voxel's centre, and each column of `direction` an axis."""
        affine = np.eye(4)
        affine[:3, :3] = (np.eye(3) if direction is None else np.asarray(direction)) * np.asarray(spacing_mm)
        affine[:3, 3] = origin_mm
        return cls(tuple(shape), affine)

    @property
    def voxel_edges_mm(self) -> np.ndarray:
        return self.affine[:3, :3]

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.voxel_edges_mm, axis=0)

    @property
    def direction(self) -> np.ndarray:
        return self.voxel_edges_mm / self.spacing_mm

    @property
    def origin_mm(self) -> np.ndarray:
        return self.affine[:3, 3]

    @property
    def extent_mm(self) -> np.ndarray:
        return self.spacing_mm * self.shape

    @property
    def centre_mm(self) -> np.ndarray:
        return self.to_world((np.array(self.shape) - 1) / 2)

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        """(..., 3) voxel indices -> LPS mm."""
        return np.asarray(indices) @ self.voxel_edges_mm.T + self.origin_mm

    def to_index(self, points_mm: ArrayLike) -> np.ndarray:
        """(..., 3) LPS mm -> fractional voxel indices."""
        return (np.asarray(points_mm) - self.origin_mm) @ np.linalg.inv(self.voxel_edges_mm).T

    def points_mm(self) -> np.ndarray:
        """Every voxel's centre: (X, Y, Z, 3)."""
        return self.to_world(np.moveaxis(np.indices(self.shape), 0, -1))

    def coordinates_mm(self) -> Tensor:
        """The same points as a float32 tensor, (3, X, Y, Z)."""
        return linear_in_index(torch.from_numpy(self.affine), self.shape)

    def matches(self, other: "Grid") -> bool:
        return self.shape == other.shape and np.allclose(self.affine, other.affine, rtol=0, atol=1e-4)

    def reindexed(self, shape: ArrayLike, start: ArrayLike = 0.0, step: ArrayLike = 1.0) -> "Grid":
        """The grid whose voxel i is this grid's voxel start + step * i."""
        inner = Grid.regular(np.asarray(shape).tolist(), step, start)
        return Grid(inner.shape, self.affine @ inner.affine)

    def resized(self, shape: ArrayLike) -> "Grid":
        """The same box, cut into another number of voxels."""
        step = np.array(self.shape) / np.asarray(shape)
        return self.reindexed(shape, (step - 1) / 2, step)

    def respaced(self, spacing_mm: ArrayLike) -> "Grid":
        """The same box, with voxels as near to `spacing_mm` as fill it."""
        # The small bias keeps rounding in the header from deciding a tie.
        return self.resized(np.maximum(np.floor(self.extent_mm / np.asarray(spacing_mm) + 0.501), 1).astype(int))

    def coarsened(self, spacing_mm: float) -> "Grid":
        """As `respaced`, but never finer than this grid."""
        return self.respaced(np.maximum(self.spacing_mm, spacing_mm))

    def permuted(self, order: Sequence[int]) -> "Grid":
        return Grid(tuple(self.shape[axis] for axis in order), self.affine[:, [*order, 3]])

    def axial_order(self) -> tuple[tuple[int, ...], list[int]]:
        """How to permute the axes, and which to flip then, so that they run to superior, posterior and left."""
        order = max(permutations(range(3)), key=lambda axes: np.abs(self.direction[[2, 1, 0], axes]).sum())
        return order, [new for new, old in enumerate(order) if self.direction[2 - new, old] < 0]

    def axial(self) -> "Grid":
        """The same voxels, with axes that run to superior, posterior and left."""
        order, flips = self.axial_order()
        grid, flipped = self.permuted(order), np.isin(range(3), flips)
        return grid.reindexed(grid.shape, flipped * (np.array(grid.shape) - 1), 1 - 2 * flipped)

    def moved(self, transform: np.ndarray) -> "Grid":
        """The grid carried through a 4x4 transform of LPS mm."""
        return Grid(self.shape, transform @ self.affine)
