"""The order of the phases, and where each starts: at its neighbour's motion, moved along the breath until it fits."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from slipwarp.geometry import AIR_HU, Image
from slipwarp.geometry.field import transform_vectors
from slipwarp.geometry.resampling import resample, rescale
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.scan import Scan

_SPACING_MM = 5.0
_LONGEST_STEP = 1.2  # In whole breaths.


class Breath:
    """Coarse copies of the phases.

    The phase that is least like the reference comes first, and needs the whole method. Its motion, the `stroke`,
    shows how this patient breathes and where the lungs slide; each other phase differs from its neighbour mostly
    by a share of it.
    """

    def __init__(self, phases: Mapping[str, Image], reference: str) -> None:
        self.names, self.reference = list(phases), reference
        self.small = {name: _small(scan) for name, scan in phases.items()}

    def order(self) -> Iterator[tuple[str, str | None]]:
        """Each phase but the reference, with the neighbour that comes before it. The last phase adjoins the first."""
        fixed = self.small[self.reference]

        def unlikeness(name: str) -> float:
            return float((self.small[name].resampled(fixed.grid).values - fixed.values).abs().mean())

        farthest = max((name for name in self.names if name != self.reference), key=unlikeness)
        yield farthest, None
        for step in (-1, 1):
            neighbour = farthest
            while (name := self.names[(self.names.index(neighbour) + step) % len(self.names)]) != self.reference:
                yield name, neighbour
                neighbour = name

    def start(self, name: str, prepared: Scan, neighbour: Motion, stroke: Motion) -> Motion:
        """`neighbour` plus the share of `stroke` with which this phase matches the reference best."""
        fixed, moving = self.small[self.reference], self.small[name]
        body = prepared.body.rescaled(fixed.grid).values
        near, far = (motion.field(fixed, prepared.lungs).vectors_mm for motion in (neighbour, stroke))

        def mismatch(share: float) -> float:
            warped = resample(moving.values[None], moving.grid, fixed.grid, torch.add(near, far, alpha=share))[0]
            return float(warped.sub_(fixed.values).abs_().mul_(body).mean())

        best = minimize_scalar(mismatch, bounds=(-_LONGEST_STEP, _LONGEST_STEP), options={"xatol": 0.01})
        return weighted_sum([neighbour, stroke], [1.0, float(best.x)])


def weighted_sum(motions: Sequence[Motion], weights: Sequence[float]) -> Motion:
    """The motion whose displacements are that sum of these motions', on each side of the pleura."""
    lattice = motions[0].lattice
    affine = np.eye(4) + sum(w * (motion.affine - np.eye(4)) for motion, w in zip(motions, weights, strict=True))
    into_sum = np.linalg.inv(affine[:3, :3] @ lattice.direction)
    parts = [
        transform_vectors(w * into_sum @ m.affine[:3, :3] @ lattice.direction, rescale(m.sides_mm, m.lattice, lattice))
        for m, w in zip(motions, weights, strict=True)
    ]
    return Motion(affine, sum(parts[1:], parts[0]), lattice)


def _small(scan: Image) -> Image:
    scan = scan.axial()
    return Image(scan.values.float().clamp(min=AIR_HU), scan.grid).coarsened(_SPACING_MM)
