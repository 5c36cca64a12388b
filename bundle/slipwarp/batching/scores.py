"""The figures that a pair's own landmarks and labels give."""

import numpy as np

from slipwarp.data.cohort import Pair
from slipwarp.data.labels import ORGANS
from slipwarp.geometry import Field
from slipwarp.metrics import landmark_errors_mm, organ_overlap


def score(field: Field, pair: Pair) -> dict[str, float]:
    figures = {}
    if (landmarks := pair.landmarks()) is not None:
        figures["error_before_mm"] = float(np.linalg.norm(np.subtract(*landmarks), axis=1).mean())
        figures["error_mm"] = float(landmark_errors_mm(field, *landmarks).mean())
    organs = pair.organs or ORGANS
    if pair.fixed.has_labels and pair.moving.has_labels:
        fixed, moving = pair.fixed.labels(organs), pair.moving.labels(organs)
        assert fixed is not None and moving is not None
        if dice := organ_overlap(field, fixed, moving, organs):
            figures |= {"dice_mean": float(np.mean(list(dice.values())))} | dice
    return figures
