"""Labelled scans, and random new patients made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from slipwarp.data.cohort import Patient, ScanFiles
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.organs import body_frame
from slipwarp.inferers.scan import Scan
from slipwarp.synthesis.appearance import in_another_phase, rescanned
from slipwarp.synthesis.noise import smooth_noise

_STORED_MM = 2.4


@dataclass(frozen=True)
class LabelledScan:
    """Organ i has the label i + 1. An organ with no voxels is unlabelled, not absent."""

    scan: Scan
    labels: Image
    organ_count: int

    @classmethod
    def read(cls, files: ScanFiles, organs: Sequence[str]) -> "LabelledScan":
        scan, labels = Scan.prepare(files.image(), _STORED_MM), files.labels(organs)
        if labels is None or not scan.hounsfield:
            raise InputError(f"Cannot train on {files.path}: it needs labels, and values in Hounsfield units.")
        return cls(scan, labels.axial(), len(organs))

    @cached_property
    def frame(self) -> np.ndarray:
        return body_frame(self.scan.body)

    @cached_property
    def organ_points_mm(self) -> dict[int, np.ndarray]:
        """Some points in each organ that is labelled."""
        voxels = {value: (self.labels.values == value).nonzero() for value in range(1, self.organ_count + 1)}
        return {k: self.labels.grid.to_world(v[:: len(v) // 500 + 1].numpy()) for k, v in voxels.items() if len(v)}

    @property
    def labelled(self) -> torch.Tensor:
        return torch.tensor([value in self.organ_points_mm for value in range(1, self.organ_count + 1)])

    def variant(self, grid: Grid, random: np.random.RandomState, bend_mm: float) -> tuple[Image, Field]:
        """The CT on `grid`, bent and scanned anew, and the bending, which carries its labels and masks too."""
        noise = smooth_noise(3, grid, 90, random) + 0.3 * smooth_noise(3, grid, 35, random)
        bend = Field(random.uniform(0.3, 1) * bend_mm * noise, grid)
        hu = resample(self.scan.image.values[None], self.scan.image.grid, grid, bend.vectors_mm)[0]
        hu = in_another_phase(hu, random) if random.rand() < 0.8 else hu
        return rescanned(Image(hu, grid), random, strength=0.6), bend


def labelled_files(patients: Sequence[Patient]) -> list[list[ScanFiles]]:
    """Each patient's scans that have labels, for the patients that have any."""
    found = [scans for patient in patients if (scans := [scan for scan in patient.scans if scan.has_labels])]
    if not found:
        raise InputError("Cannot train: no scan of the dataset has labels. See docs/datasets.md for where they go.")
    return found
