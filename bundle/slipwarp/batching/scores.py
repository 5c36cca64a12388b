"""The figures that a pair's own landmarks and labels give, under the names that `slipwarp evaluate` has for them."""

from pathlib import Path

import numpy as np

from slipwarp.batching.jobs import Job
from slipwarp.data.images import naming
from slipwarp.data.labels import LabelValues
from slipwarp.data.layouts.files import listed_path
from slipwarp.data.layouts.pair_list import SIDES
from slipwarp.evaluation import landmark_figures, structure_figures
from slipwarp.geometry import Field, Grid


def has_truth(job: Job) -> bool:
    return any(key.endswith(("points", "labels")) for key in job.entry.cells)


def score(job: Job, field: Field, moving: Grid | None, frame: str | None, values: LabelValues) -> dict[str, float]:
    figures: dict[str, float] = {}
    if points := _both(job, "points"):
        figures |= landmark_figures(field, *points, moving, frame)
    if labels := _both(job, "labels"):
        structures = structure_figures(field, *labels, job.entry.cells.get("organs"), values)
        dice = {f"dice_{name}": own["dice"] for name, own in structures.items()}
        figures |= {"dice_mean": float(np.mean(list(dice.values())))} | dice
    return figures


def _both(job: Job, kind: str) -> tuple[Path, Path] | None:
    cells = [job.entry.cells.get(f"{side}_{kind}") for side in SIDES]
    if not any(cells):
        return None
    with naming(job.origin):
        if not all(cells):
            raise ValueError(f"it needs both fixed_{kind} and moving_{kind}, or neither")
        return listed_path(cells[0], job.base), listed_path(cells[1], job.base)
