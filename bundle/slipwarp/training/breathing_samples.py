"""Training pairs for the lung networks."""

from collections.abc import Sequence

import numpy as np
import torch

from slipwarp.anatomy import Cavity
from slipwarp.data.cohort import Patient
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.inferers import RegistrationInferer
from slipwarp.inferers.comparison import Comparison
from slipwarp.inferers.prediction import known_voxels
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import sample
from slipwarp.networks import network_input
from slipwarp.training.cases import central_slices
from slipwarp.training.samples import Sample, Samples, tilted
from slipwarp.transforms import RandSlidingMotion

_WEIGHT_OUTSIDE_LUNGS = 0.4


class BreathingSamples(Samples):
    """Two random phases of one patient, or one scan with synthetic motion, as the network meets them in inference.

    A sample has `image` (2, ...), `masks` (2, ...), and for synthetic motion the `truth` (3, ...) in voxels, with
    a `truth_weight` (1, ...) that is zero for real pairs.

    Args:
        inferer: gives the network's spacing, and the coarse alignment of real pairs.
        patch: the size of a sample, in slices, rows and columns. None takes whole scans, one to a batch.
        real_share: how often a patient with several scans gives a real pair.
        slices: keeps only each scan's central slices; see `central_slices`.
    """

    def __init__(
        self,
        patients: Sequence[Patient],
        inferer: RegistrationInferer,
        motion: RandSlidingMotion,
        patch: Sequence[int] | None = (88, 72, 64),
        real_share: float = 0.5,
        slices: int | dict[str, int] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        if inferer.prediction is None:
            raise InputError("Training needs an inferer with a prediction stage.")
        self.patients, self.inferer, self.prediction, self.motion = patients, inferer, inferer.prediction, motion
        self.patch, self.real_share, self.slices = patch, real_share, slices

    def draw(self, random: np.random.RandomState) -> Sample:
        patient = random.randint(len(self.patients))
        phases = random.permutation(len(self.patients[patient].scans)).tolist()
        if len(phases) > 1 and random.rand() < self.real_share:
            fixed, moving = (
                self.cached(self._prepare, patient, phases[0]),
                self.cached(self._prepare, patient, phases[1]),
            )
            affine = self.cached(self._align, patient, *phases[:2], size=None)
            image, masks = self.prediction.inputs(fixed, moving, affine, self._place(fixed, random))
            truth = torch.zeros(4, *image.shape[1:])
            return {"image": image, "masks": masks, "truth": truth[:3], "truth_weight": truth[3:]}
        return self._synthetic(patient, phases[0], random)

    def _synthetic(self, patient: int, phase: int, random: np.random.RandomState) -> Sample:
        scan, (sharp, lungs, cavity) = (
            self.cached(self._prepare, patient, phase),
            self.cached(self._sharp_scan_and_cavity, patient, phase, size=25),
        )
        grid = tilted(self._place(scan, random), random)
        pair = self.motion.set_random_state(state=random).pair(sharp, lungs, cavity, grid)  # type: ignore[attr-defined]
        ddf, known = pair.truth.ddf_voxels(), known_voxels(scan, grid)
        found = sample(known[None, None], ddf[None], fill=0)[0]
        body = pair.truth.warp(scan.body, "other").values
        return {
            "image": network_input(pair.moving.values, pair.fixed.values),
            "masks": torch.stack([pair.lungs.values, known]),
            "truth": ddf,
            "truth_weight": known * found * torch.maximum(pair.lungs.values, _WEIGHT_OUTSIDE_LUNGS * body),
        }

    def _place(self, scan: Scan, random: np.random.RandomState) -> Grid:
        whole = self.prediction.grid_for(scan.image.grid)
        if self.patch is None:
            return whole
        room = np.array(whole.shape) - self.patch
        return whole.reindexed(self.patch, np.round(room * random.beta(1.5, 1.5, 3)))

    def _prepare(self, patient: int, phase: int) -> Scan:
        return Scan.prepare(central_slices(self.patients[patient].scans[phase].image(), self.slices), 2.0)

    def _sharp_scan_and_cavity(self, patient: int, phase: int) -> tuple[Image, Image, Cavity]:
        scan = self.cached(self._prepare, patient, phase)
        if scan.lungs is None:
            raise InputError(f"Cannot train on {scan.image.name}: it shows no lungs, or is not in Hounsfield units.")
        # Finer than the samples, so that reading it between voxels blurs little, and no finer, against aliasing.
        smooth = scan.image.coarsened(0.8 * self.prediction.spacing_mm, cubic=True)
        sharp = smooth.rescaled(smooth.grid.respaced(0.65 * self.prediction.spacing_mm), cubic=True)
        return sharp, scan.lungs, Cavity.around(scan.lungs)

    def _align(self, patient: int, fixed: int, moving: int) -> np.ndarray:
        if self.inferer.coarse is None:
            return np.eye(4)
        return self.inferer.coarse(
            Comparison(
                self.cached(self._prepare, patient, fixed),
                self.cached(self._prepare, patient, moving),
                self.inferer.similarity,
            )
        )
