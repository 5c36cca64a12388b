"""Pairs to score, from a dataset's own landmarks and labels or from synthetic motion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slipwarp.anatomy import Cavity
from slipwarp.data.cohort import Pair, Patient
from slipwarp.errors import InputError
from slipwarp.geometry import Image
from slipwarp.inferers.scan import Scan
from slipwarp.synthesis import KnownPair, breathe

Slices = int | Mapping[str, int] | None
_SYNTHETIC_DIAPHRAGM_MM = (12.0, 25.0)


@dataclass(frozen=True)
class Case:
    """`landmarks` are fixed and moving points, `wall` marks those at the chest wall, and `known` holds a true field."""

    name: str
    fixed: Image
    moving: Image
    landmarks: tuple[np.ndarray, np.ndarray] | None = None
    wall: np.ndarray | None = None
    known: KnownPair | None = None


def central_slices(image: Image, slices: Slices) -> Image:
    """The middle axial slices: a count, or a count for each slice width, such as {"256": 96, "512": 112}."""
    if slices is None:
        return image
    image = image.axial()
    count = slices if isinstance(slices, int) else {str(k): v for k, v in slices.items()}.get(str(image.grid.shape[2]))
    if count is None:
        raise InputError(f"Cannot crop {image.name}: `slices` has no count for its width of {image.grid.shape[2]}.")
    start = max(0, (image.grid.shape[0] - count) // 2)
    return image.cropped((slice(start, start + count), slice(None), slice(None)))


class BreathingCases:
    """Each patient's pairs, read one at a time. A patient with one scan gives two synthetic pairs."""

    def __init__(self, patients: Sequence[Patient], slices: Slices = None) -> None:
        self.patients, self.slices = patients, slices

    def __len__(self) -> int:
        return sum(len(patient.pairs) or len(_SYNTHETIC_DIAPHRAGM_MM) for patient in self.patients)

    def __iter__(self) -> Iterator[Case]:
        for patient in self.patients:
            yield from map(self._real, patient.pairs) if patient.pairs else self._synthetic(patient)

    def _real(self, pair: Pair) -> Case:
        fixed, moving = (central_slices(scan.image(), self.slices) for scan in (pair.fixed, pair.moving))
        landmarks, wall = pair.landmarks(), pair.wall()
        if landmarks is not None and self.slices is not None:
            heights = fixed.grid.to_index(landmarks[0])[:, 0]
            kept = (heights >= -0.5) & (heights <= fixed.grid.shape[0] - 0.5)
            landmarks, wall = (landmarks[0][kept], landmarks[1][kept]), None if wall is None else wall[kept]
        return Case(pair.name, fixed, moving, landmarks, wall)

    def _synthetic(self, patient: Patient) -> Iterator[Case]:
        scan = Scan.prepare(patient.scans[0].image(), 2.0)
        if scan.lungs is None:
            raise InputError(f"Cannot score {scan.image.name}: it has no second scan, and no lungs to move.")
        for seed, travel_mm in enumerate(_SYNTHETIC_DIAPHRAGM_MM):
            random = np.random.RandomState(seed)
            pair = breathe(scan.image, scan.lungs, Cavity.around(scan.lungs), scan.image.grid, random, travel_mm)
            yield Case(
                f"{patient.name} synthetic {travel_mm:g} mm", pair.fixed, pair.moving, pair.landmarks(), known=pair
            )
