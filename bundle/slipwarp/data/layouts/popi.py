"""The POPI model: 00-P.mhd to 90-P.mhd, with points in 00-Landmarks.pts and so on."""

import re
from pathlib import Path

import numpy as np

from slipwarp.data.layouts.creatis import CreatisScan
from slipwarp.data.layouts.files import nearest
from slipwarp.data.layouts.records import Patient, ScanFiles, annotated, pairs_against


class PopiScan(CreatisScan):
    def _read_points(self, path: Path) -> np.ndarray:
        points = super()._read_points(path)
        return points[:40] if len(points) == 41 else points  # The 41st is an artefact.


def patients(files: list[Path]) -> list[Patient]:
    scans: dict[str, ScanFiles] = {}
    for path in files:
        if match := re.fullmatch(r"(\d0)[-_]p\.mhd", path.name.lower()):
            phase = match[1]
            if phase in scans:
                raise ValueError(f"{scans[phase].path} and {path} are the same scan; give the folder of one")
            tables = [other for other in files if re.fullmatch(rf"{phase}[-_]landmarks\.pts", other.name.lower())]
            scans[phase] = PopiScan(phase, path, nearest(tables, path))
    if not scans:
        return []
    ordered = tuple(scans[phase] for phase in sorted(scans))
    inhale = scans.get("10", ordered[0])
    return [Patient("popi", ordered, annotated(pairs_against("popi", inhale, ordered)))]
