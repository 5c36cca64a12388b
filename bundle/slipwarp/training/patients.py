"""The patients of a run: the user's, or generated ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slipwarp.data import write_image
from slipwarp.data.cohort import Patient, find_patients, split_patients
from slipwarp.data.outputs import staged
from slipwarp.synthesis import Phantom
from slipwarp.training.processes import on_first, say


class Cohort:
    """`training` and `validation` patients, split by patient.

    Args:
        dataset_dir: any layout that `find_patients` knows. For None, phantoms are written to `output_dir`.
        held_out: a count, a share, or names; None holds out everyone, for scoring.
    """

    def __init__(
        self,
        dataset_dir: str | Sequence[str] | None,
        output_dir: str,
        held_out: float | Sequence[str] | None = 0.2,
        label_values: Any = None,
    ) -> None:
        source = on_first(write_phantoms, Path(str(output_dir)) / "phantoms") if dataset_dir is None else dataset_dir
        patients = find_patients(source, label_values=label_values)
        self.training: Sequence[Patient]
        self.training, self.validation = ([], patients) if held_out is None else split_patients(patients, held_out)
        if not self.validation:
            say("No patient is held out, so validation scores the training patients.")
            self.validation = self.training


def write_phantoms(folder: Path, count: int = 5, spacing_mm: float = 2.5) -> Path:
    """A folder for each patient, with two phases and their landmarks and labels."""
    for seed in range(count):
        names = [f"{phase}{ending}" for ending in (".csv", "_labels.nii.gz", ".nii.gz") for phase in ("00", "50")]
        patient = folder / f"phantom{seed + 1}"
        if (patient / names[-1]).exists():
            continue
        phantom = Phantom(seed + 1, diaphragm_mm=12 + 4 * seed)
        pair = phantom.pair(spacing_mm)
        with staged(patient, names) as scratch:
            for phase, scan, field, points in zip(
                ("00", "50"), (pair.fixed, pair.moving), (pair.truth, None), pair.landmarks(), strict=True
            ):
                write_image(scan, scratch / f"{phase}.nii.gz")
                write_image(phantom.labels(scan.grid, field), scratch / f"{phase}_labels.nii.gz")
                np.savetxt(scratch / f"{phase}.csv", points, "%.3f", ",", header="x,y,z", comments="")
    return folder
