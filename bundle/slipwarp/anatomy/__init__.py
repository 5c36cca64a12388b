"""Finds the body, the lungs and the pleura."""

from slipwarp.anatomy.cavity import Cavity
from slipwarp.anatomy.intensity import TISSUE_HU, in_hounsfield, kind_of, why_not_hounsfield
from slipwarp.anatomy.masks import body_and_lungs, bounding_box, foreground
from slipwarp.anatomy.pleura import inside_pleura, surface_normals
from slipwarp.anatomy.region import is_chest_scan

__all__ = [
    "TISSUE_HU",
    "Cavity",
    "body_and_lungs",
    "bounding_box",
    "foreground",
    "in_hounsfield",
    "inside_pleura",
    "is_chest_scan",
    "kind_of",
    "surface_normals",
    "why_not_hounsfield",
]
