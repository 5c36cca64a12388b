"""Grids, images and displacement fields, all in LPS millimetres."""

from slipwarp.geometry.field import Field
from slipwarp.geometry.grid import RAS_TO_LPS, Grid
from slipwarp.geometry.image import AIR_HU, Image

__all__ = ["AIR_HU", "RAS_TO_LPS", "Field", "Grid", "Image"]
