"""Finds a round field of view that cuts through the body, as in cone-beam CT."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy.intensity import TISSUE_HU
from slipwarp.geometry import Image
from slipwarp.kernels import blur

_RIM_MM = (6.0, 16.0)  # Inside the edge, where the signal has not yet fallen off.
_LEAST_TISSUE_ON_RIM = 0.4
_LUNG_HU = -900.0
_MOST_MISFIT = 0.06
_MOST_BETWEEN_FAT_AND_LUNG = 0.15


def truncating_view(ct: Image) -> Image | None:
    """For axial slices, the mask of the view if its edge could pass for the skin, else None."""
    if depth_in_round_view_mm(ct) is None:
        return None
    seen = ct.values > _padding(ct.values)
    return Image((blur(seen, 6.0 / ct.grid.spacing_mm) > 0.97).float(), ct.grid, ct.name)


def depth_in_round_view_mm(ct: Image) -> np.ndarray | None:
    """How far inside such a view each pixel of a slice lies, or None if there is no such view."""
    some = ct.values[:: max(1, len(ct.values) // 8)].cpu()
    seen = ((some - _padding(some)).abs() > 0.5).any(0).numpy()
    if seen.mean() > 0.95 or not seen.any() or _padding(some) > _LUNG_HU:
        return None
    places = np.moveaxis(np.indices(seen.shape), 0, -1) * ct.grid.spacing_mm[1:]
    radii = np.linalg.norm(places - places[seen].mean(0), axis=-1)
    depth = np.quantile(radii[seen], 0.995) - radii
    if ((depth > 0) != seen).mean() > _MOST_MISFIT:
        return None
    rim = some[:, torch.from_numpy((depth > _RIM_MM[0]) & (depth < _RIM_MM[1]))]
    tissue, body = ((rim > level).float().mean() for level in (TISSUE_HU, _LUNG_HU))
    # A view of the heart or of one lung runs through lung for much of its way.
    return depth if tissue > _LEAST_TISSUE_ON_RIM or (tissue > 0.2 and body > 0.6) else None


def _padding(values: Tensor) -> Tensor:
    return values[:, [0, -1]][:, :, [0, -1]].min()


def is_shaded(ct: Image, view: Image) -> bool:
    """Whether much of the view lies between fat and lung, as soft tissue does under cone-beam shading."""
    hu = ct.values[view.values > 0]
    return bool(((hu > -650) & (hu < -200)).float().mean() > _MOST_BETWEEN_FAT_AND_LUNG)
