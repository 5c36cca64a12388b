"""How well organs overlap."""

from collections.abc import Sequence

from slipwarp.geometry import Field, Image
from slipwarp.metrics.surfaces import compare_labels


def organ_overlap(
    field: Field, fixed: Image, moving: Image, organs: Sequence[str], distances: bool = False
) -> dict[str, float]:
    """`dice_<organ>` in percent and perhaps `hd95_<organ>_mm`, for the organs that both label maps have.

    Organ i has the value i + 1. An organ that lands wholly outside has Dice 0 and no distance.
    """
    warped = (field if field.grid.matches(fixed.grid) else field.resampled(fixed.grid)).warp(moving, "labels")
    maps = [Image(labels.values.int().where(labels.values <= len(organs), 0), fixed.grid) for labels in (fixed, warped)]
    figures = {}
    for value, found in compare_labels(maps[0], maps[1], distances).items():
        if (moving.values == value).any():
            figures[f"dice_{organs[value - 1]}"] = float(found["dice"])
            if "hd95_mm" in found:
                figures[f"hd95_{organs[value - 1]}_mm"] = found["hd95_mm"]
    return figures
