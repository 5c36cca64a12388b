"""Lets organ maps guide coarse alignment, the blocks and refinement."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy.masks import bounding_box, large_parts
from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import rescale
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.organs import SPACING_MM, organ_probabilities
from slipwarp.inferers.scan import Maps, Scan
from slipwarp.kernels import blur
from slipwarp.metrics import pattern_correlation
from slipwarp.networks import OrganHead

_BONE_HU = 220.0
_LEAST_CHANCE = 1e-4


class OrganGuidance:
    """Gives each scan soft maps of the organs, the body and bone, and says how much they count.

    Maps can be wrong, so the more the two images agree, as within one patient, the less they count.

    Args:
        organs: in the order of the organ head's channels, and of the values 1, 2, ... in a label map.
        weights: of each map's squared difference, beside the similarity. Those not named get "other".
        fading: points of the curve from the images' correlation to the share of those weights left in refinement.
        least_ml: for organs of which the head tends to find only a part, the volume to grow that part to.
    """

    def __init__(
        self,
        organs: Sequence[str],
        weights: Mapping[str, float],
        fading: Sequence[tuple[float, float]] = ((0.5, 1.0), (0.6, 0.1), (0.68, 0.0)),
        least_ml: Mapping[str, float] | None = None,
    ) -> None:
        self.organs, self.weights, self.fading, self.least_ml = organs, weights, fading, least_ml or {}

    def with_maps(self, scan: Scan, head: OrganHead | None, labels: Image | None = None) -> Scan:
        """Organs that `labels` has are taken from it, and the others from the head."""
        if scan.unmasked is not None:  # The head needs to see the whole body.
            whole = self.with_maps(scan.unmasked, head, labels)
            return replace(scan, maps=whole.maps, unmasked=whole)
        grid = scan.image.grid.respaced(SPACING_MM)
        organs = scan.image.values.new_zeros(len(self.organs), *grid.shape)
        if head is not None and scan.hounsfield:
            found, head_grid = organ_probabilities(scan, head)
            voxels = [1000 * self.least_ml.get(name, 0) / grid.spacing_mm.prod() for name in self.organs]
            organs = torch.stack(
                [_tidied(*organ) for organ in zip(rescale(found, head_grid, grid), voxels, strict=True)]
            )
            if "lung" in self.organs and scan.lungs is not None:
                # Thresholds outline a lung better than the head, which in turn tells it from bowel gas.
                lung, dark = organs[self.organs.index("lung")], scan.lungs.rescaled(grid).values
                if (lung * dark).sum() > 0.3 * dark.sum():
                    lung.clamp_(min=dark)
        if labels is not None:
            given = label_maps(labels, len(self.organs), grid)
            organs = torch.where(given.amax((1, 2, 3), keepdim=True) > 0, given, organs)
        bone = torch.sigmoid((scan.image.values - _BONE_HU) / 30) * scan.hounsfield
        body = scan.body.rescaled(grid).values
        return replace(
            scan, maps=Maps(torch.cat([organs, torch.stack([body, body * rescale(bone, scan.image.grid, grid)])]), grid)
        )

    def map_weights(self) -> Tensor:
        return torch.tensor(
            [self.weights.get(name, self.weights["other"]) for name in (*self.organs, "body", "bone")]
        ).float()

    def strength(self, fixed: Scan, moving: Scan, motion: Motion) -> float:
        small = fixed.image.coarsened(4.0)
        correlation = pattern_correlation(motion.field(small, None), small, moving.image, fixed.body)
        return float(np.interp(correlation, *np.array(self.fading).T))


def label_maps(labels: Image, count: int, grid: Grid) -> Tensor:
    """(count, *grid.shape): each voxel's share of the values 1 to `count`."""
    fine = grid.resized(2 * np.array(grid.shape))
    values = labels.resampled(fine, fill=0, nearest=True).values
    return torch.stack([rescale(values == value, fine, grid) for value in range(1, count + 1)])


def _tidied(chances: Tensor, least_voxels: float) -> Tensor:
    """An organ's map without specks or holes, and with its threshold lowered until it is large enough."""
    if 0 < (chances > 0.5).sum() < least_voxels < chances.numel():
        threshold = chances.flatten().topk(int(least_voxels)).values[-1].clamp(min=_LEAST_CHANCE)
        chances = torch.sigmoid(chances.logit(1e-9) - threshold.logit())
    result = torch.zeros_like(chances)
    if (likely := Image(chances > 0.3, Grid.regular(chances.shape))).values.any():
        box = bounding_box(likely, 8, likely.grid)
        kept = large_parts(likely.values[box].cpu(), share=0.2).to(chances.device)
        result[box] = torch.maximum(chances[box] * (blur(kept, 1.0) > 0.03), (blur(kept, 2.5) > 0.6).to(chances))
    return result
