"""Tells CT in Hounsfield units from other images."""

from torch import Tensor

from slipwarp.geometry.field import Kind
from slipwarp.geometry.image import Image

TISSUE_HU = -500.0
"""Halfway between air and water: where the skin and the pleura are taken to lie."""


def why_not_hounsfield(values: Tensor) -> str | None:
    """The reason why these cannot be a CT's Hounsfield units, or None if they can."""
    few = values[::2, ::3, ::3].float()
    low, high = (bound.item() for bound in few.aminmax())

    def share(start: float, stop: float) -> float:
        return ((few > start) & (few < stop)).float().mean().item()

    if high - low < 100:
        return f"its values only span {low:.3g} to {high:.3g}"
    if share(900, 1150) > max(0.02, 3 * share(-1100, -100)):
        return "it has no air or fat, and much of it is near 1024, as if that had been added"
    if share(-1100, -50) < 1e-3:
        return "it has no negative values for air or fat, as with MR, PET, or CT cropped to within an organ"
    return None


def kind_of(scan: Image) -> Kind:
    """For `Field.warp`, which fills CT with air and anything else with 0."""
    return "other" if why_not_hounsfield(scan.values) else "ct"
