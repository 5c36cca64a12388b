"""Tells chest scans from others."""

from slipwarp.anatomy.intensity import in_hounsfield, why_not_hounsfield
from slipwarp.anatomy.masks import body_and_lungs
from slipwarp.geometry import Image

_SPACING_MM = 4.0
# The share of slices that must show lung. An abdominal scan may show much, but ends where the lungs are wide.
_SHARE_WITH_APEX, _SHARE_WITHOUT_APEX = 0.4, 0.65


def is_chest_scan(image: Image) -> bool:
    """Whether this is a CT that is mostly of the lungs."""
    image = image.resampled(image.grid.axial().coarsened(_SPACING_MM))
    if why_not_hounsfield((image := in_hounsfield(image)).values):
        return False
    body, lungs = body_and_lungs(image)
    body_areas, lung_areas = body.sum((1, 2)), lungs.sum((1, 2))
    share = (lung_areas > 0.05 * body_areas).sum() / body_areas.count_nonzero().clamp(min=1)
    shows_apex = lung_areas[-1] < 0.5 * lung_areas.max()
    return bool(share >= (_SHARE_WITH_APEX if shows_apex else _SHARE_WITHOUT_APEX))
