"""Samples, objective and validation of the organ head."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Evaluator
from torch import Tensor, nn

from slipwarp.data.cohort import Patient
from slipwarp.geometry import Grid
from slipwarp.inferers.organs import SPACING_MM, organ_input, organ_probabilities
from slipwarp.inferers.prediction import known_voxels
from slipwarp.kernels import precise
from slipwarp.losses import DiceLoss
from slipwarp.losses.base import masked_mean
from slipwarp.networks import OrganHead
from slipwarp.training.labelled import LabelledScan, labelled_files
from slipwarp.training.processes import pooled
from slipwarp.training.samples import CACHED_SCANS, Sample, Samples, tilted

_ON_AN_ORGAN = 0.75


class OrganSamples(Samples):
    """Patches with `image` (3, ...), `labels` and `known` (1, ...), and `labelled` (organs,).

    Args:
        bend_mm: the most that a patch is deformed by, as a standard deviation.
        again: most patches lie on an organ, each as often as the others, and once more for each time it is named here.
    """

    def __init__(
        self,
        patients: Sequence[Patient],
        organs: Sequence[str],
        patch: Sequence[int] = (48, 64, 64),
        bend_mm: float = 7.0,
        again: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        self.files, self.patch = [scan for scans in labelled_files(patients) for scan in scans], patch
        self.organs, self.bend_mm, self.again = organs, bend_mm, [organs.index(name) + 1 for name in again]

    def _read(self, index: int) -> LabelledScan:
        return LabelledScan.read(self.files[index], self.organs)

    def draw(self, random: np.random.RandomState) -> Sample:
        source = self.cached(self._read, random.randint(len(self.files)))
        whole, found = source.scan.image.grid, source.organ_points_mm
        organs = [found[value] for value in (*found, *self.again) if value in found]
        place = random.beta(2, 2, 3) * whole.shape
        if organs and random.rand() < _ON_AN_ORGAN:
            points = organs[random.randint(len(organs))]
            place = whole.to_index(points[random.randint(len(points))] + random.normal(0, 25, 3))
        margin = np.minimum(0.4 * SPACING_MM * np.array(self.patch) / whole.spacing_mm, np.array(whole.shape) / 2)
        centre = whole.to_world(np.clip(place, margin, whole.shape - margin))
        offset = whole.direction @ (np.array(self.patch) - 1) * SPACING_MM / 2
        upright = Grid.regular(self.patch, SPACING_MM, centre - offset, whole.direction)
        ct, bend = source.variant(
            tilted(upright, random, sizes=(0.8, 1.35), stretch=0.15, mirror=False), random, self.bend_mm
        )
        frame = source.frame.copy()
        frame[:3, 3] += random.normal(0, 0.07, 3)
        return {
            "image": organ_input(ct, frame),
            "labels": bend.warp(source.labels, "labels").values[None].long(),
            "known": known_voxels(source.scan, ct.grid, bend.vectors_mm)[None],
            "labelled": source.labelled,
        }


class OrganObjective(nn.Module):
    """Cross-entropy + Dice. An organ that a scan's labels lack may lie anywhere in its background."""

    def forward(self, head: OrganHead, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        labels, known, labelled = batch["labels"], batch["known"], batch["labelled"].float()[..., None, None, None]
        chances = precise(head(batch["image"])).softmax(1)
        organs = chances[:, 1:] * labelled
        truth = (labels == torch.arange(1, organs.shape[1] + 1, device=labels.device).view(-1, 1, 1, 1)).float()
        right = torch.where(labels > 0, chances.gather(1, labels), 1 - organs.sum(1, keepdim=True))
        # Pooled over the batch, so that finding an organ in a patch without it costs too.
        shared, sizes = (pooled((part * known).sum((0, 2, 3, 4))) for part in (organs * truth, organs + truth))
        terms = {
            "cross_entropy": 2 * masked_mean(-right.clamp(min=1e-6).log(), known).mean(),
            "dice": 1 - ((2 * shared + 50) / (sizes + 50)).mean(),
        }
        middle = np.s_[0, :, :, labels.shape[3] // 2, None]
        found, true = (1.5 / organs.shape[1] * v - 1 for v in (chances[middle].argmax(0), labels[middle][0]))
        return terms, torch.stack([batch["image"][middle][0], found, true])


class OrganEvaluator(Evaluator):
    """`state.metrics` gets each organ's mean Dice in percent, and their `dice_mean`.

    Args:
        device: by default, the head stays where it is.
    """

    def __init__(self, patients: Sequence[Patient], head: OrganHead, device: str | None = None) -> None:
        files = [scan for scans in labelled_files(patients) for scan in scans]
        super().__init__(device=device, val_data_loader=range(len(files)), decollate=False)  # type: ignore[arg-type]
        self._read = lru_cache(CACHED_SCANS)(lambda index: LabelledScan.read(files[index], head.organs))
        self.head, self.scores = head, dict[str, list[float]]()
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self.scores.clear())
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _iteration(self, engine: Any, index: Any) -> dict[str, Any]:
        source = self._read(index)
        chances, grid = organ_probabilities(source.scan, self.head.to(self.state.device).eval())
        labels = source.labels.resampled(grid, fill=0, nearest=True).values.to(chances.device)
        for value in source.organ_points_mm:
            loss = DiceLoss()((chances[value - 1] > 0.5)[None, None], (labels == value)[None, None])
            self.scores.setdefault(f"dice_{self.head.organs[value - 1]}", []).append(100 * (1 - loss.item()))
        return {}

    def _summarise(self) -> None:
        means = {name: float(np.mean(values)) for name, values in self.scores.items()}
        self.state.metrics = means | {"dice_mean": float(np.mean(list(means.values())))}
