"""Translation, rigid and affine alignment."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from slipwarp.geometry import Image
from slipwarp.geometry.grid import linear_in_index
from slipwarp.inferers.comparison import Comparison
from slipwarp.inferers.translation import best_translation
from slipwarp.kernels.replay import Differentiated, can_replay

_BREATH_MM = 24.0
STAGES = ("translation", "rigid", "affine")


class CoarseAlignment:
    """Searches all shifts, then fits a rigid and an affine transform by L-BFGS.

    Args:
        spacing_mm: the resolution of both fits.
        final_spacings_mm: finer ones, added when no deformable stage follows.
        steps: the most iterations of one fit.
        cavity_weight: how much the inside of the rib cage counts when a deformable stage follows. Ribs look
            alike, so a wall that the diaphragm drags along may settle one rib off.
    """

    def __init__(
        self,
        spacing_mm: float = 8.0,
        final_spacings_mm: Sequence[float] = (4.0, 2.0),
        steps: int = 15,
        cavity_weight: float = 1.0,
    ) -> None:
        self.spacing_mm, self.final_spacings_mm, self.steps = spacing_mm, final_spacings_mm, steps
        self.cavity_weight = cavity_weight

    def __call__(
        self, comparison: Comparison, start: np.ndarray | None = None, stop_after: str | None = None
    ) -> np.ndarray:
        """The 4x4 transform from fixed to moving points. `start` takes the place of the search."""
        fixed = comparison.fixed
        transform = best_translation(fixed, comparison.moving) if start is None else start
        if self.cavity_weight != 1 and stop_after is None and fixed.cavity is not None:
            grid = fixed.image.grid.coarsened(self.spacing_mm)
            inside = (fixed.cavity.depth_mm(grid) > 0).to(fixed.image.values)
            emphasis = Image(1 + (self.cavity_weight - 1) * inside, grid)
            comparison = replace(comparison, fixed=replace(fixed, emphasis=emphasis))
            transform = self._level_with_wall(comparison, transform) if start is None else transform
        if stop_after == "translation":
            return transform
        rigid = stop_after == "rigid" or (stop_after is None and (fixed.cone_beam or comparison.moving.cone_beam))
        coarsest_mm = min(self.spacing_mm, comparison.fixed.image.grid.extent_mm.mean() / 20)
        transform = self._fit(comparison, coarsest_mm, transform, rigid=True)
        for spacing_mm in [*[coarsest_mm] * (not rigid), *(self.final_spacings_mm if stop_after else ())]:
            transform = self._fit(comparison, spacing_mm, transform, rigid)
        return transform

    def _level_with_wall(self, comparison: Comparison, shift: np.ndarray) -> np.ndarray:
        """The search may have followed the diaphragm, so the heights within a breath of it are tried on the wall."""
        fixed = comparison.at(self.spacing_mm)
        still = fixed.values.new_zeros(3, *fixed.grid.shape)
        mismatch, up = comparison.mismatch(self.spacing_mm, shift, still), still.new_tensor([0, 0, 1]).view(3, 1, 1, 1)
        heights = sorted(np.arange(-_BREATH_MM, _BREATH_MM + 1, 4.0).tolist(), key=abs)
        moved = shift.copy()
        moved[2, 3] += min(heights, key=lambda height: mismatch(still + height * up).item())
        return moved

    def _fit(self, comparison: Comparison, spacing_mm: float, start: np.ndarray, rigid: bool) -> np.ndarray:
        fixed = comparison.at(spacing_mm)
        grid, mismatch = (
            fixed.grid,
            comparison.mismatch(spacing_mm, start, fixed.values.new_zeros(3, *fixed.grid.shape)),
        )
        centre, step_mm = torch.from_numpy(grid.centre_mm), grid.spacing_mm.mean()
        lever_mm = grid.extent_mm.mean() / 4

        def transform(parameters: Tensor) -> Tensor:
            # Scaled so that one unit of any parameter moves a typical point by one voxel.
            shift, shape = step_mm * parameters[:3], step_mm / lever_mm * parameters[3:].view(3, 3)
            linear = torch.matrix_exp((shape - shape.T) / 2 if rigid else shape)
            rows = torch.cat([linear, (shift + centre - linear @ centre)[:, None]], dim=1)
            return torch.cat([rows, rows.new_tensor([[0, 0, 0, 1]])])

        loss = Differentiated(
            lambda steps: mismatch(linear_in_index(steps, grid.shape)), can_replay(comparison.similarity)
        )

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = torch.tensor(values, requires_grad=True)
            steps = (transform(parameters) - torch.eye(4)) @ torch.from_numpy(grid.affine)
            value, slopes = loss(steps.detach().to(fixed.values.device, torch.float32))
            return value.item(), torch.autograd.grad(steps, parameters, slopes.cpu().double())[0].numpy()

        limits = {"maxiter": self.steps, "maxfun": 2 * self.steps, "ftol": 1e-5}
        found = minimize(objective, np.zeros(12), jac=True, method="L-BFGS-B", options=limits)
        return start @ transform(torch.from_numpy(found.x)).numpy()
