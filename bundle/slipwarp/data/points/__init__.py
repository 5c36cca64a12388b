"""Landmark files: tables, 3D Slicer's markups and elastix's point lists."""

from slipwarp.data.points.checks import outside, paired
from slipwarp.data.points.landmarks import FRAMES, SUFFIXES, Landmarks, read_points, read_wall
from slipwarp.data.points.writing import check_output, write_landmarks

__all__ = [
    "FRAMES",
    "SUFFIXES",
    "Landmarks",
    "check_output",
    "outside",
    "paired",
    "read_points",
    "read_wall",
    "write_landmarks",
]
