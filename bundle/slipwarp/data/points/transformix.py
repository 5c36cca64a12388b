"""The outputpoints.txt that transformix writes."""

import re

import numpy as np

from slipwarp.data.points.listing import DECIMALS, Listing

_OUTPUT_POINT = re.compile(r"; *OutputPoint *= *\[([^\]]*)\]")


def is_output_points(text: str) -> bool:
    return text.startswith("Point") and bool(_OUTPUT_POINT.search(text))


def parse_output_points(text: str) -> Listing:
    """The mapped points. They are written back as an elastix point list, as the other columns would be wrong."""
    found = []
    for number, line in enumerate(text.strip().splitlines(), 1):
        point = _OUTPUT_POINT.search(line)
        if not point or len(point[1].split()) != 3:
            raise ValueError(f"line {number} has no OutputPoint of three numbers")
        found.append(point[1].split())
    return Listing(np.array(found, np.float64), {"lps"}, [[] for _ in found], [""] * len(found), _point_list)


def _point_list(points_mm: np.ndarray) -> str:
    rows = (" ".join(f"{value:z.{DECIMALS}f}" for value in point) for point in points_mm)
    return "\n".join(["point", str(len(points_mm)), *rows, ""])
