"""How well organs overlap."""

from collections.abc import Sequence

from monai.metrics import compute_hausdorff_distance

from slipwarp.geometry import Field, Image


def organ_overlap(
    field: Field, fixed: Image, moving: Image, organs: Sequence[str], distances: bool = False
) -> dict[str, float]:
    """`dice_<organ>` in percent and perhaps `hd95_<organ>_mm`, for the organs that both label maps have.

    Organ i has the value i + 1. An organ that lands wholly outside has Dice 0 and no distance.
    """
    warped = (field if field.grid.matches(fixed.grid) else field.resampled(fixed.grid)).warp(moving, "labels")
    figures = {}
    for value, organ in enumerate(organs, start=1):
        a, b = fixed.values.cpu() == value, warped.values.cpu() == value
        if a.any() and (moving.values == value).any():
            figures[f"dice_{organ}"] = 200 * int((a & b).count_nonzero()) / int(a.count_nonzero() + b.count_nonzero())
            if distances and b.any():
                spacing = fixed.grid.spacing_mm.tolist()
                distance = compute_hausdorff_distance(
                    b[None, None], a[None, None], True, percentile=95, spacing=spacing
                )
                figures[f"hd95_{organ}_mm"] = distance.item()
    return figures
