"""The six 4D-CT patients of CREATIS: <patient>/mhd/00.mhd, with points in <patient>/pts/00.pts."""

import re
from dataclasses import replace
from pathlib import Path

from slipwarp.data.layouts.records import Patient, ScanFiles, annotated, pairs_against
from slipwarp.geometry import Image


class CreatisScan(ScanFiles):
    def image(self) -> Image:
        """A chest holds air, so a copy without negative values is stored as HU + 1024."""
        image = super().image()
        return image if image.values.min() < 0 else replace(image, values=image.values - 1024)


def patients(files: list[Path]) -> list[Patient]:
    points = {(path.parent.parent, path.stem): path for path in files if path.suffix.lower() == ".pts"}
    cases: dict[Path, list[ScanFiles]] = {}
    for path in files:
        if path.parent.name.lower() == "mhd" and re.fullmatch(r"\d0\.mhd", path.name.lower()):
            folder = path.parent.parent
            cases.setdefault(folder, []).append(CreatisScan(path.stem, path, points.get((folder, path.stem))))
    return [
        Patient(folder.name, tuple(scans), annotated(pairs_against(folder.name, scans[0], scans)))
        for folder, scans in cases.items()
    ]
