"""Multi-resolution refinement of one pair."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from slipwarp.anatomy import Cavity, inside_pleura, surface_normals
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.inferers.comparison import Comparison, Term
from slipwarp.inferers.motion import Motion, cell_mm
from slipwarp.kernels import blur, expand, lattice_shape, reusing_buffers
from slipwarp.kernels.replay import Differentiated, can_replay

# Each side's field goes on beyond the pleura, where it is never read. Full stiffness there would hold it back.
_STIFFNESS_ELSEWHERE = 0.03
_WALL_DEPTH_MM = 10.0
_MOMENTUM, _MEMORY = 0.8, 0.95
# Weaker gradients take proportionally shorter steps. Any less, and a field that is already right jitters.
_LEAST_PULL = 0.03
_CONVERGED = 1.05  # A level ends once no pull exceeds a twentieth of that.


class Refinement:
    """Minimises similarity + regulariser + sliding over control points, from coarse levels to fine.

    Args:
        levels: each {"spacing_mm": ..., "steps": ...}, and optionally "stride": voxels between control
            points, 2 by default. No level is finer than the scans.
        regulariser: a field loss, applied to each side of the pleura.
        sliding: a `SlidingLoss`, or None for one smooth field.
        step_size: the first step of a level, in control cells. It falls to a fifth.
        gradient_sigma: blurs each side's gradient, in control cells.
    """

    def __init__(
        self,
        levels: Sequence[Mapping[str, Any]],
        regulariser: nn.Module,
        sliding: nn.Module | None = None,
        step_size: float = 0.1,
        gradient_sigma: float = 1.2,
    ) -> None:
        for level in levels:
            if not {"spacing_mm", "steps"} <= level.keys() <= {"spacing_mm", "steps", "stride"}:
                raise InputError(f"A level needs spacing_mm and steps, and may have stride, but has {dict(level)}.")
        self.levels, self.regulariser, self.sliding = levels, regulariser, sliding
        self.step_size, self.gradient_sigma = step_size, gradient_sigma

    def __call__(self, comparison: Comparison, motion: Motion, progress: bool = False) -> Motion:
        lungs = None if self.sliding is None else comparison.fixed.lungs
        motion = motion.merged(comparison.fixed.lungs) if lungs is None else motion
        cavity = None if lungs is None else comparison.fixed.cavity
        voxels = [math.prod(comparison.fixed.image.grid.coarsened(level["spacing_mm"]).shape) for level in self.levels]
        total = sum(count * level["steps"] for count, level in zip(voxels, self.levels, strict=True))
        layout = "Refining {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(total=total, bar_format=layout, leave=False, disable=not progress) as bar:
            for count, level in zip(voxels, self.levels, strict=True):
                motion = self._refine(comparison, motion, lungs, cavity, partial(bar.update, count), **level)
        return motion

    def _refine(
        self,
        comparison: Comparison,
        motion: Motion,
        lungs: Image | None,
        cavity: Cavity | None,
        tick: Callable[[], object],
        spacing_mm: float,
        steps: int,
        stride: int = 2,
    ) -> Motion:
        fixed = comparison.at(spacing_mm)
        lattice = fixed.grid.reindexed(lattice_shape(fixed.grid.shape, stride), 0, stride)
        nodes = motion.nodes(lattice, 1 if lungs is None else 2).detach()
        inside = torch.zeros_like(fixed.values) if lungs is None else inside_pleura(fixed, lungs).float()
        mismatch = comparison.mismatch(spacing_mm, motion.affine, expand(nodes, inside, stride), lattice)
        roughness = self._roughness(lattice, lungs, cavity)
        count, replay = nodes[0, 0].numel(), can_replay(comparison.similarity, self.regulariser, self.sliding)
        loss = Differentiated(
            lambda nodes: count * (mismatch(expand(nodes, inside, stride)) + roughness(nodes)), replay
        )
        with reusing_buffers():
            self._descend(nodes, loss, steps, tick)
        return motion.with_nodes(nodes, lattice)

    def _roughness(self, lattice: Grid, lungs: Image | None, cavity: Cavity | None) -> Term:
        spacing_mm, sliding = lattice.spacing_mm.tolist(), self.sliding
        if lungs is None or cavity is None or sliding is None:
            return lambda nodes: self.regulariser(nodes, None, spacing_mm)
        share = lungs.rescaled(lattice)
        stiffness = (3 * blur(torch.stack([1 - share.values, share.values]), 1.0)).clamp(_STIFFNESS_ELSEWHERE, 1)
        masks, weights = stiffness[:, None, None], stiffness.mean((1, 2, 3)).tolist()
        normals = surface_normals(share, max(0.6 * lattice.spacing_mm.mean(), 4.0))
        area = normals.square().sum(0).sqrt()
        normals, cell = normals / area.clamp(min=1e-6), cell_mm(lattice, normals)
        attached = (cavity.depth_mm(lattice).to(area) / _WALL_DEPTH_MM - 1).clamp(0, 1)

        def roughness(nodes: Tensor) -> Tensor:
            sides = nodes.unbind()
            smooth = sum(
                w * self.regulariser(u[None], m, spacing_mm) for u, m, w in zip(sides, masks, weights, strict=True)
            )
            return smooth + sliding((sides[1] - sides[0]) * cell, normals, area, attached)

        return roughness

    def _descend(self, nodes: Tensor, loss: Differentiated, steps: int, tick: Callable[[], object]) -> None:
        """Adam on a blurred gradient. A node's three components share one scale, so no axis is favoured."""
        mean, energy = torch.zeros_like(nodes), torch.zeros_like(nodes[:, :1])
        for step in range(1, steps + 1):
            gradient = blur(loss(nodes)[1], self.gradient_sigma)
            mean.lerp_(gradient, 1 - _MOMENTUM)
            energy.lerp_(gradient.square_().sum(1, keepdim=True), 1 - _MEMORY)
            scale = (energy / (3 - 3 * _MEMORY**step)).sqrt_().add_(_LEAST_PULL)
            if scale.max() < _CONVERGED * _LEAST_PULL:
                return
            size = self.step_size * (1 - 0.8 * (step - 1) / steps) / (1 - _MOMENTUM**step)
            nodes.addcdiv_(mean, scale, value=-size)
            tick()
