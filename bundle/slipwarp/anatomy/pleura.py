"""Where the lung ends, and where it may slide."""

from torch import Tensor

from slipwarp.anatomy.intensity import TISSUE_HU
from slipwarp.geometry import Image
from slipwarp.kernels import blur, central_differences

_SEARCH_MM = 3.0


def inside_pleura(ct: Image, lungs: Image) -> Tensor:
    """The lung mask on the CT's grid, which may be finer or coarser, with its edge moved onto the CT's own."""
    soft = Image(blur(lungs.values, _SEARCH_MM / lungs.grid.spacing_mm), lungs.grid).rescaled(ct.grid).values
    return (soft > 0.62) | ((soft > 0.1) & (ct.values < TISSUE_HU))


def surface_normals(mask: Image, sigma_mm: float) -> Tensor:
    """The smoothed mask's gradient in 1/mm, (3, X, Y, Z): along the normal, and as long as the area per volume."""
    spacing_mm = mask.grid.spacing_mm
    slopes = central_differences(blur(mask.values, sigma_mm / spacing_mm))
    return slopes / slopes.new_tensor(spacing_mm.tolist()).view(3, 1, 1, 1)
