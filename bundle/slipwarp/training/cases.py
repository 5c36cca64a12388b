"""Pairs to score, from a dataset's own landmarks and labels or from synthetic motion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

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
    """`landmarks` are fixed and moving points, `wall` marks those at the chest wall, `known` holds a true field, and
    `labels` are fixed and moving maps in which `organs[i]` has the value i + 1.
    """

    name: str
    fixed: Image
    moving: Image
    landmarks: tuple[np.ndarray, np.ndarray] | None = None
    wall: np.ndarray | None = None
    known: KnownPair | None = None
    labels: tuple[Image, Image] | None = None
    organs: Sequence[str] = ()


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


class OrganCases:
    """The patients' labelled pairs, read one at a time. Patients without one are paired with each other in turn.

    Args:
        limit: take only so many pairs, spread over the list.
    """

    def __init__(self, patients: Sequence[Patient], organs: Sequence[str], limit: int | None = None) -> None:
        self.organs, self.pairs, alone = organs, list[Pair](), []
        for patient in patients:
            own = [pair for pair in patient.pairs if pair.fixed.has_labels and pair.moving.has_labels]
            self.pairs += own
            alone += [] if own else [(patient.name, scan) for scan in patient.scans if scan.has_labels][:1]
        self.pairs += [Pair(f"{a}__{b}", fixed, moving) for (a, fixed), (b, moving) in pairwise(alone)]
        if not self.pairs:
            names = ", ".join(patient.name for patient in patients[:5])
            raise InputError(f"Cannot score {names}: two scans with labels are needed. Hold out more patients.")
        if limit is not None and limit < len(self.pairs):
            self.pairs = [self.pairs[index * len(self.pairs) // limit] for index in range(limit)]

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[Case]:
        for pair in self.pairs:
            fixed, moving = pair.fixed.labels(self.organs), pair.moving.labels(self.organs)
            assert fixed is not None and moving is not None
            for value, organ in enumerate(self.organs, start=1):
                if pair.organs is not None and organ not in pair.organs:
                    fixed = Image(fixed.values * (fixed.values != value), fixed.grid)
            yield Case(pair.name, pair.fixed.image(), pair.moving.image(), labels=(fixed, moving), organs=self.organs)
