"""The transform while it is being estimated."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy import bounding_box, inside_pleura
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.field import affine_vectors, transform_vectors
from slipwarp.geometry.resampling import permute_space, rescale, restore_order
from slipwarp.kernels import constant

_SLAB_VOXELS = 2**21


@dataclass(frozen=True)
class Motion:
    """x -> affine(x + u(x)), where u has one smooth field on each side of the pleura.

    Attributes:
        affine: 4x4, in LPS mm.
        sides_mm: (1 or 2, 3, *lattice.shape) along the lattice's axes: outside the lungs, then inside them.
        lattice: its axes are those of the fixed scan's axial slices.
    """

    affine: np.ndarray
    sides_mm: Tensor
    lattice: Grid

    @classmethod
    def from_affine(cls, affine: np.ndarray, fixed: Image) -> "Motion":
        return cls(affine, fixed.values.new_zeros(1, 3, 1, 1, 1), fixed.grid.resized((1, 1, 1)))

    def nodes(self, lattice: Grid, sides: int) -> Tensor:
        """u on another lattice, in that lattice's cells."""
        sides_mm = rescale(self.sides_mm[:sides], self.lattice, lattice).expand(sides, -1, -1, -1, -1)
        return sides_mm / cell_mm(lattice, sides_mm)

    def merged(self, lungs: Image | None) -> "Motion":
        """As one field, blended across the pleura."""
        inside = 0.0 if lungs is None else lungs.rescaled(self.lattice).values
        return replace(self, sides_mm=torch.lerp(self.sides_mm[:1], self.sides_mm[-1:], inside))

    def with_nodes(self, nodes: Tensor, lattice: Grid) -> "Motion":
        return replace(self, sides_mm=nodes.detach() * cell_mm(lattice, nodes), lattice=lattice)

    def field(self, fixed: Image, lungs: Image | None) -> Field:
        """On the fixed scan's own grid. Each voxel takes one side whole: nothing is blended across the pleura."""
        # Turned to the lattice's axes but not flipped, which would copy a field of gigabytes.
        order, _ = fixed.grid.axial_order()
        scan = Image(permute_space(fixed.values, order), fixed.grid.permuted(order))
        sides = transform_vectors(self.affine[:3, :3] @ self.lattice.direction, self.sides_mm)
        vectors = rescale(sides[0], self.lattice, scan.grid)
        planes = max(1, (_SLAB_VOXELS if vectors.is_cpu else 16 * _SLAB_VOXELS) // scan.values[0].numel())
        for start in range(0, len(scan.values), planes):
            slab = scan.cropped((slice(start, start + planes), slice(None), slice(None)))
            part = vectors[:, start : start + planes]
            if lungs is not None and len(sides) == 2:
                box = bounding_box(lungs, 6.0, slab.grid)
                if slab.values[box].numel():
                    near, target = slab.cropped(box), part[:, *box]
                    inner = rescale(sides[1], self.lattice, near.grid)
                    torch.where(inside_pleura(near, lungs), inner, target, out=target)
            part += affine_vectors(torch.from_numpy(self.affine).to(part.device), slab.grid)
        return Field(restore_order(vectors, order), fixed.grid)


def cell_mm(lattice: Grid, like: Tensor) -> Tensor:
    """The lattice's spacing, shaped to scale (..., 3, X, Y, Z)."""
    return constant(tuple(lattice.spacing_mm.tolist()), like).view(3, 1, 1, 1)
