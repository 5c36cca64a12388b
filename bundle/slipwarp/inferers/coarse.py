"""Translation, rigid and affine alignment."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from slipwarp.geometry.field import affine_vectors
from slipwarp.inferers.level import Level
from slipwarp.inferers.scan import Scan
from slipwarp.inferers.translation import best_translation

STAGES = ("translation", "rigid", "affine")


class CoarseAlignment:
    """Searches all shifts, then fits a rigid and an affine transform by L-BFGS.

    Args:
        spacing_mm: the resolution of both fits.
        final_spacings_mm: finer ones, added when no deformable stage follows.
        steps: the most iterations of one fit.
    """

    def __init__(
        self, spacing_mm: float = 8.0, final_spacings_mm: Sequence[float] = (4.0, 2.0), steps: int = 15
    ) -> None:
        self.spacing_mm, self.final_spacings_mm, self.steps = spacing_mm, final_spacings_mm, steps

    def __call__(
        self,
        fixed: Scan,
        moving: Scan,
        similarity: nn.Module,
        start: np.ndarray | None = None,
        stop_after: str | None = None,
    ) -> np.ndarray:
        """The 4x4 transform from fixed to moving points. `start` takes the place of the search."""
        transform = best_translation(fixed, moving) if start is None else start
        if stop_after == "translation":
            return transform
        level = Level.at(fixed, moving, min(self.spacing_mm, fixed.image.grid.extent_mm.mean() / 20))
        rigid = stop_after == "rigid"
        transform = self._fit(level, transform, similarity, rigid=True)
        if not rigid:
            transform = self._fit(level, transform, similarity, rigid=False)
        for spacing_mm in self.final_spacings_mm if stop_after else ():
            transform = self._fit(Level.at(fixed, moving, spacing_mm), transform, similarity, rigid)
        return transform

    def _fit(self, level: Level, start: np.ndarray, similarity: nn.Module, rigid: bool) -> np.ndarray:
        grid, target = level.fixed.grid, level.fixed.values[None, None]
        matrix, spacing_mm = level.matrix(start), grid.spacing_mm.tolist()
        weight = level.weight(target.new_zeros(3, *grid.shape), matrix)
        centre, step_mm = torch.from_numpy(grid.centre_mm), grid.spacing_mm.mean()
        lever_mm = grid.extent_mm.mean() / 4

        def transform(parameters: Tensor) -> Tensor:
            # Scaled so that one unit of any parameter moves a typical point by one voxel.
            shift, shape = step_mm * parameters[:3], step_mm / lever_mm * parameters[3:].view(3, 3)
            linear = torch.matrix_exp((shape - shape.T) / 2 if rigid else shape)
            rows = torch.cat([linear, (shift + centre - linear @ centre)[:, None]], dim=1)
            return torch.cat([rows, rows.new_tensor([[0, 0, 0, 1]])])

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = torch.tensor(values, requires_grad=True)
            warped = level.warp(affine_vectors(transform(parameters).to(target.device), grid), matrix)
            loss = similarity(warped, target, weight, spacing_mm)
            return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

        limits = {"maxiter": self.steps, "maxfun": 2 * self.steps, "ftol": 1e-5}
        found = minimize(objective, np.zeros(12), jac=True, method="L-BFGS-B", options=limits)
        return start @ transform(torch.from_numpy(found.x)).numpy()
