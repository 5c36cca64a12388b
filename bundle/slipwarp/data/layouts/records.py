"""What every layout yields: patients, their scans, and the pairs to evaluate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slipwarp.data.images import read_image
from slipwarp.data.labels import ORGANS, LabelValues, read_labels
from slipwarp.data.points import read_points, read_wall
from slipwarp.errors import InputError
from slipwarp.geometry import Image


@dataclass(frozen=True)
class ScanFiles:
    """One phase or time point. Each method reads its file anew; layouts with other conventions override them."""

    name: str
    path: Path
    points_path: Path | None = None
    labels_path: Path | None = None
    label_values: LabelValues = field(default=None, hash=False)

    @property
    def has_labels(self) -> bool:
        return self.labels_path is not None

    def image(self) -> Image:
        """In HU."""
        return read_image(self.path)

    def points(self) -> np.ndarray | None:
        """(N, 3) in LPS mm."""
        return None if self.points_path is None else self._read_points(self.points_path)

    def labels(self, organs: Sequence[str] = ORGANS) -> Image | None:
        """uint8 on the label file's grid: i + 1 for organs[i], and 0 for anything else."""
        return None if self.labels_path is None else read_labels(self.labels_path, organs, self.label_values)

    def _read_points(self, path: Path) -> np.ndarray:
        return read_points(path)


@dataclass(frozen=True)
class Pair:
    """Two scans to register. `organs` are those to score, or None for all."""

    name: str
    fixed: ScanFiles
    moving: ScanFiles
    organs: tuple[str, ...] | None = None

    @property
    def has_landmarks(self) -> bool:
        return self.fixed.points_path is not None and self.moving.points_path is not None

    def landmarks(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The fixed and the moving points, each (N, 3) in LPS mm, which correspond row by row."""
        fixed, moving = self.fixed.points(), self.moving.points()
        if fixed is None or moving is None:
            return None
        if len(fixed) != len(moving):
            raise InputError(
                f"{self.fixed.points_path} has {len(fixed)} points and {self.moving.points_path} has {len(moving)}; "
                "they must correspond row by row."
            )
        return fixed, moving

    def wall(self) -> np.ndarray | None:
        """(N,) booleans: the landmarks marked "wall" in the fixed scan's table, or else in the moving scan's."""
        if (landmarks := self.landmarks()) is None:
            return None
        marks = (read_wall(path) for path in (self.fixed.points_path, self.moving.points_path) if path)
        return next((wall[: len(landmarks[0])] for wall in marks if wall is not None), None)


@dataclass(frozen=True)
class Patient:
    """Scans in phase order. They stay on one side of any split."""

    name: str
    scans: tuple[ScanFiles, ...]
    pairs: tuple[Pair, ...] = ()


def pairs_against(patient: str, fixed: ScanFiles, scans: Sequence[ScanFiles]) -> tuple[Pair, ...]:
    """`fixed` against each other scan."""
    return tuple(Pair(f"{patient}-{fixed.name}-{scan.name}", fixed, scan) for scan in scans if scan != fixed)


def annotated(pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """The pairs that have landmarks, or all if none has."""
    return tuple([pair for pair in pairs if pair.has_landmarks] or pairs)
