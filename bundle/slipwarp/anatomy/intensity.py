"""Tells CT in Hounsfield units from other images."""

import math
from dataclasses import replace

from torch import Tensor

from slipwarp.geometry.field import Kind
from slipwarp.geometry.image import Image

TISSUE_HU = -500.0
"""Halfway between air and water: where the skin and the pleura are taken to lie."""
_OFFSET = 1024


def why_not_hounsfield(values: Tensor) -> str | None:
    """The reason why these cannot be a CT's Hounsfield units, or None if they can."""
    few = _few(values)
    low, high = (bound.item() for bound in few.aminmax())
    if high - low < 100:
        return f"its values only span {low:.3g} to {high:.3g}"
    if _is_offset(few) or _share(few, 900, 1150) > max(0.02, 3 * _share(few, -1100, -100)):
        return f"it has no air or fat, and much of it is near {_OFFSET}, as if that had been added"
    if _share(few, -1100, -50) < 1e-3:
        return "it has no negative values for air or fat, as with MR, PET, or CT cropped to within an organ"
    if _share(few, 500, math.inf) > max(_share(few, -1100, -50), 10 * _share(few, -1100, -500)):
        return "it has few negative values and many bright ones, as with MR or PET"
    return None


def in_hounsfield(scan: Image) -> Image:
    """The scan itself, or if it is a CT stored with air at 0 and water near 1024, a copy without that offset."""
    return replace(scan, values=scan.values.float() - _OFFSET) if _is_offset(_few(scan.values)) else scan


def _few(values: Tensor) -> Tensor:
    step = max(1, round((values.numel() / 2**17) ** (1 / 3)))
    return values[::step, ::step, ::step].float()


def _share(values: Tensor, start: float, stop: float) -> float:
    return ((values > start) & (values < stop)).count_nonzero().item() / values.numel()


def _is_offset(values: Tensor) -> bool:
    """In CT, nearly all that is denser than lung lies in a narrow band about water. MR and PET spread."""
    band, denser, between = (_share(values - _OFFSET, *span) for span in ((-200, 250), (-500, math.inf), (-700, -200)))
    return band > max(0.02, 0.75 * denser, 3 * between)


def kind_of(scan: Image) -> Kind:
    """For `Field.warp`, which fills CT with air and anything else with 0."""
    return "other" if why_not_hounsfield(scan.values) else "ct"
