"""The generated scans that the features are timed on."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from slipwarp.data import write_image
from slipwarp.geometry import Field, Grid, Image
from slipwarp.synthesis import Phantom

PHASES = {"inhale": 1.0, "exhaling": 0.6, "exhale": 0.0, "inhaling": 0.3}
"""With each one's share of the full breath."""
PAIRS = 3
_DRAWN_MM = 2.0
_NOISE_HU = 10.0


@dataclass(frozen=True)
class Inputs:
    """One folder, laid out so that it is also a dataset to train on and a datastore for MONAI Label."""

    folder: Path
    grid: Grid

    def scan(self, phase: str) -> Path:
        return self.folder / "patient" / f"{phase}.nii.gz"

    def labels(self, phase: str) -> Path:
        return self.folder / "patient" / f"{phase}_labels.nii.gz"

    def points(self, phase: str) -> Path:
        return self.folder / "patient" / f"{phase}.csv"

    def between(self, phase: str) -> Path:
        return self.folder / f".{phase}.nii.gz"

    @property
    def phases(self) -> list[Path]:
        return [self.scan(phase) if self.scan(phase).exists() else self.between(phase) for phase in PHASES]

    @property
    def pairs(self) -> Path:
        return self.folder / "pairs.json"


def grid_for(size: str, slices: int) -> Grid:
    """In a scanner's axis order. `slices` sets the clinical size."""
    shape = np.array((110, 80, 100) if size == "small" else (512, 512, slices))
    extent_mm = np.array((330.0, 240.0, 300.0) if size == "small" else (360.0, 360.0, 300.0))
    return Grid.regular(shape.tolist(), extent_mm / shape, (extent_mm / shape - extent_mm) / 2)


def write_inputs(folder: Path, grid: Grid) -> Inputs:
    """A breathing torso as int16. It is drawn at 2 mm at most, so finer voxels add noise but no detail."""
    inputs, phantom, random = Inputs(folder, grid), Phantom(), torch.Generator().manual_seed(0)
    inputs.scan("inhale").parent.mkdir(parents=True)
    breath = phantom.pair(max(_DRAWN_MM, grid.spacing_mm.min()))
    points = dict(zip(("inhale", "exhale"), breath.landmarks(), strict=True))
    for phase, share in PHASES.items():
        field = Field(share * breath.truth.vectors_mm, breath.truth.grid)
        hu = phantom.scan(field.grid, field).resampled(grid, fill=-1000).values
        hu.add_(torch.randn(grid.shape, generator=random), alpha=_NOISE_HU)
        write_image(Image(hu.round_().short(), grid), inputs.scan(phase) if phase in points else inputs.between(phase))
        if phase in points:
            labels = phantom.labels(field.grid, field).resampled(grid, fill=0, nearest=True)
            write_image(Image(labels.values.byte(), grid), inputs.labels(phase))
            write_points(points[phase], inputs.points(phase))
    scans = {"fixed": str(inputs.scan("inhale")), "moving": str(inputs.scan("exhale"))}
    inputs.pairs.write_text(json.dumps([{"name": str(index), **scans} for index in range(PAIRS)]))
    return inputs


def write_points(points_mm: np.ndarray, path: Path, wall: np.ndarray | None = None) -> None:
    groups = np.where(np.zeros(len(points_mm)) if wall is None else wall, "wall", "inner")
    header = "x_lps_mm,y_lps_mm,z_lps_mm,group"
    np.savetxt(path, np.c_[points_mm.astype(str), groups], "%s", ",", header=header, comments="")
