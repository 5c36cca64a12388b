"""DIR-Lab's 4DCT and COPD cases: headerless images, and points as voxel indices from 1."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from slipwarp.data.images import naming
from slipwarp.data.layouts.files import nearest
from slipwarp.data.layouts.records import Pair, Patient, ScanFiles, annotated, pairs_against
from slipwarp.data.points import read_points
from slipwarp.geometry import Grid, Image

_SLICES = {
    "case": (94, 112, 104, 99, 106, 128, 136, 128, 128, 120),
    "copd": (121, 102, 126, 126, 131, 119, 112, 115, 116, 135),
}
_PIXEL_MM = {
    "case": (0.97, 1.16, 1.15, 1.13, 1.10, 0.97, 0.97, 0.97, 0.97, 0.97),
    "copd": (0.625, 0.645, 0.652, 0.590, 0.647, 0.633, 0.625, 0.586, 0.664, 0.742),
}
_SLICE_MM = 2.5
_IMAGE = re.compile(r"(case|copd)(10|[1-9])_(t\d0|[ie]bh)(?:ct|_s|-ssm)?\.img")


@dataclass(frozen=True)
class DirLabScan(ScanFiles):
    grid: Grid = field(kw_only=True, compare=False)

    def image(self) -> Image:
        with naming(str(self.path)):
            size, needed = self.path.stat().st_size, 2 * np.prod(self.grid.shape)
            if size != needed:
                raise ValueError(
                    f"it has {size:,} bytes, and {self.grid.shape} voxels take {needed:,}; unpack it again"
                )
            stored = np.fromfile(self.path, "<i2").reshape(self.grid.shape, order="F")
        # Outside the field of view the stored value is negative, and becomes air.
        return Image(torch.from_numpy(stored.clip(0) - 1024), self.grid, str(self.path))

    def _read_points(self, path: Path) -> np.ndarray:
        return read_points(path, self.grid, first_index=1)


def patients(files: list[Path]) -> list[Patient]:
    cases: dict[str, dict[str, ScanFiles]] = {}
    for path in files:
        if match := _IMAGE.fullmatch(path.name.lower()):
            kind, number, phase = match.groups()
            name = {"ibh": "iBH", "ebh": "eBH"}.get(phase, phase.upper())
            scan = DirLabScan(name, path, grid=_grid(kind, int(number)))
            if (other := cases.setdefault(kind + number, {}).setdefault(name, scan)) is not scan:
                raise ValueError(f"{other.path} and {path} are the same scan; give the folder of one")
    return [_patient(name, list(scans.values()), files) for name, scans in cases.items()]


def _grid(kind: str, number: int) -> Grid:
    """The first slice is the most superior."""
    width, pixel_mm = 256 if kind == "case" and number <= 5 else 512, _PIXEL_MM[kind][number - 1]
    shape = (width, width, _SLICES[kind][number - 1])
    return Grid.regular(shape, (pixel_mm, pixel_mm, _SLICE_MM), direction=np.diag([1, 1, -1]))


def _patient(name: str, scans: list[ScanFiles], files: list[Path]) -> Patient:
    def with_points(scan: ScanFiles, series: str) -> ScanFiles:
        pattern = re.compile(rf"{name}_{series}_{scan.name}(_xyz)?(_r1)?\.txt", re.IGNORECASE)
        return replace(scan, points_path=nearest([path for path in files if pattern.fullmatch(path.name)], scan.path))

    def pair_by(pair: Pair, series: str) -> Pair:
        return replace(pair, fixed=with_points(pair.fixed, series), moving=with_points(pair.moving, series))

    extreme, sampled = "(dirlab)?300", "4d-75"
    scans.sort(key=lambda scan: (scan.name == "eBH", scan.name))
    pairs = [
        best if (best := pair_by(pair, extreme)).has_landmarks else pair_by(pair, sampled)
        for pair in pairs_against(name, scans[0], scans)
    ]
    scans = [own if (own := with_points(scan, extreme)).points_path else with_points(scan, sampled) for scan in scans]
    return Patient(name, tuple(scans), annotated(pairs))
