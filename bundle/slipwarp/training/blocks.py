"""Samples and objective of the whole-body blocks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from slipwarp.data.cohort import Patient
from slipwarp.errors import InputError
from slipwarp.geometry import Grid
from slipwarp.inferers import RegistrationInferer
from slipwarp.inferers.comparison import Comparison
from slipwarp.inferers.prediction import known_voxels
from slipwarp.kernels import sample
from slipwarp.losses import DiceLoss
from slipwarp.networks import DecompositionNetwork, network_input
from slipwarp.networks.decomposition import in_both
from slipwarp.synthesis.noise import smooth_noise
from slipwarp.training.labelled import LabelledScan, labelled_files
from slipwarp.training.levels import Outcome, summed_over_updates
from slipwarp.training.samples import Sample, Samples, tilted

_MAP_ERROR_MM = 3.0
_ORGAN_MISSED = 0.05


class BodySamples(Samples):
    """Two scans, each bent anew, after coarse alignment and on the network's grid.

    A sample has `image` and `known` (2, ...), and the true `labels` (2, maps, ...). Its `maps` are those labels
    with errors like the organ head's, which on its own training scans makes too few.

    Args:
        within_patient: how often both scans are of one patient. One with a single scan gives it twice.
        most_slices: longer samples are cut to this many slices, around an organ.
    """

    def __init__(
        self,
        patients: Sequence[Patient],
        inferer: RegistrationInferer,
        within_patient: float = 0.35,
        most_slices: int = 40,
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        if inferer.prediction is None or inferer.guidance is None or inferer.coarse is None:
            raise InputError("Training the blocks needs an inferer with guidance, coarse and prediction stages.")
        self.prediction, self.guidance, self.coarse = inferer.prediction, inferer.guidance, inferer.coarse
        self.files, self.similarity = labelled_files(patients), inferer.similarity
        self.within_patient, self.most_slices = within_patient, most_slices

    def draw(self, random: np.random.RandomState) -> Sample:
        order = random.permutation(len(self.files)).tolist()
        patients = order[:1] * 2 if len(order) == 1 or random.rand() < self.within_patient else order[:2]
        first, second = ((patient, random.randint(len(self.files[patient]))) for patient in patients)
        fixed, moving = self.cached(self._with_maps, *first), self.cached(self._with_maps, *second)
        grid = tilted(self._place(fixed, random), random, mirror=False)
        landing = tilted(grid, random, (0.97, 1.03), 0.03, mirror=False, turn=0.02).moved(
            self.cached(self._align, first, second, size=None)
        )
        sides = self._side(moving, landing, random), self._side(fixed, grid, random)
        ct, known, labels, maps = (torch.stack(parts) for parts in zip(*sides, strict=True))
        return {"image": network_input(*ct), "known": known, "labels": labels, "maps": maps}

    def _side(self, source: LabelledScan, grid: Grid, random: np.random.RandomState) -> tuple[Tensor, ...]:
        ct, bend = source.variant(grid, random, bend_mm=6.0)
        assert source.scan.maps is not None
        labels = source.scan.maps.resampled(grid, bend.vectors_mm)
        error = random.uniform(0, _MAP_ERROR_MM) / grid.spacing_mm.mean() * smooth_noise(3, grid, 30, random)
        found = torch.from_numpy(random.rand(len(labels) - 2, 1, 1, 1) > _ORGAN_MISSED)
        maps = torch.cat([found * sample(labels[None, :-2], error[None])[0], labels[-2:]])
        return ct.values, known_voxels(source.scan, grid, bend.vectors_mm), labels, maps

    def _place(self, source: LabelledScan, random: np.random.RandomState) -> Grid:
        whole = self.prediction.grid_for(source.scan.image.grid)
        if self.prediction.shape is not None or whole.shape[0] <= self.most_slices:
            return whole
        organs = list(source.organ_points_mm.values()) or [whole.centre_mm[None]]
        middle = whole.to_index(organs[random.randint(len(organs))].mean(0))[0] + random.normal(0, 8)
        start = np.clip(middle - self.most_slices / 2, 0, whole.shape[0] - self.most_slices)
        return whole.reindexed((self.most_slices, *whole.shape[1:]), (start, 0, 0))

    def _with_maps(self, patient: int, scan: int) -> LabelledScan:
        source = LabelledScan.read(self.files[patient][scan], self.guidance.organs)
        prepared = self.guidance.with_maps(source.scan, None, source.labels)
        spacing_mm = 0.8 * self.prediction.grid_for(prepared.image.grid).spacing_mm.min()
        return replace(source, scan=replace(prepared, image=prepared.image.coarsened(spacing_mm)))

    def _align(self, fixed: tuple[int, int], moving: tuple[int, int]) -> np.ndarray:
        scans = self.cached(self._with_maps, *fixed).scan, self.cached(self._with_maps, *moving).scan
        return self.coarse(Comparison(*scans, self.similarity, self.guidance.map_weights()))


class BlockObjective(nn.Module):
    """The paper's equation 5 on the field up to one block: similarity + Dice of that block's maps + regulariser.

    An organ that either scan lacks is skipped. The losses see cubic voxels of size 1.
    """

    def __init__(
        self, network: DecompositionNetwork, similarity: nn.Module, regulariser: nn.Module, dice_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.network, self.similarity, self.regulariser = network, similarity, regulariser
        self.dice, self.dice_weight = DiceLoss(squared=True), dice_weight

    def forward(self, block: nn.Module, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        network, names = self.network, list(self.network.blocks)
        index = list(network.blocks.values()).index(block)
        image, maps, known = network.prepared(batch["image"], batch["maps"], batch["known"])
        labels = network.prepared(batch["image"], batch["labels"], batch["known"])[1][
            :, :, network.channels[names[index]]
        ]
        before = image.new_zeros(len(image), 3, *image.shape[2:])
        with torch.no_grad():
            for name in names[:index]:
                before = network.stages(name, before, image, maps, known, every=False)[-1]
            both = known[:, 1:] * sample(known[:, :1], before, fill=0)
            shared = in_both(sample(labels[:, 0], before) * both, labels[:, 1] * both)[..., None, None, None]
        moving, fixed = torch.cat([image[:, :1], labels[:, 0]], 1), torch.cat([image[:, 1:], labels[:, 1] * shared], 1)

        def terms(of: Outcome) -> dict[str, Tensor]:
            return {
                "similarity": self.similarity(of.warped[:, :1], of.fixed[:, :1], of.known),
                "dice": self.dice_weight * self.dice(of.warped[:, 1:], of.fixed[:, 1:], of.known),
                "regulariser": self.regulariser(of.ddf),
            }

        return summed_over_updates(terms, network.stages(names[index], before, image, maps, known), moving, fixed, both)
