"""Finds a round field of view that cuts through the body, as in cone-beam CT."""

import numpy as np
import torch

from slipwarp.anatomy.intensity import TISSUE_HU
from slipwarp.geometry import Image
from slipwarp.kernels import blur

_RIM_MM = (6.0, 16.0)  # Inside the edge, where the signal has not yet fallen off.
_LEAST_TISSUE_ON_RIM = 0.4
_MOST_MISFIT = 0.06
_MOST_BETWEEN_FAT_AND_LUNG = 0.15


def truncating_view(ct: Image) -> Image | None:
    """For axial slices, the mask of the view if its edge could pass for the skin, else None."""
    some = ct.values[:: max(1, len(ct.values) // 8)].cpu()
    padding = some.min()
    seen = (some > padding).any(0).numpy()
    if seen.mean() > 0.95 or not seen.any():
        return None
    places = np.moveaxis(np.indices(seen.shape), 0, -1) * ct.grid.spacing_mm[1:]
    radii = np.linalg.norm(places - places[seen].mean(0), axis=-1)
    radius = np.quantile(radii[seen], 0.995)
    rim = torch.from_numpy((radii < radius - _RIM_MM[0]) & (radii > radius - _RIM_MM[1]))
    if ((radii < radius) != seen).mean() > _MOST_MISFIT or (
        some[:, rim] > TISSUE_HU
    ).float().mean() < _LEAST_TISSUE_ON_RIM:
        return None
    return Image((blur(ct.values > padding, 6.0 / ct.grid.spacing_mm) > 0.97).float(), ct.grid, ct.name)


def is_shaded(ct: Image, view: Image) -> bool:
    """Whether much of the view lies between fat and lung, as soft tissue does under cone-beam shading."""
    hu = ct.values[view.values > 0]
    return bool(((hu > -650) & (hu < -200)).float().mean() > _MOST_BETWEEN_FAT_AND_LUNG)
