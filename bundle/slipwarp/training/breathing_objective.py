"""What the lung networks minimise."""

import torch
from torch import Tensor, nn

from slipwarp.kernels import precise, sample
from slipwarp.losses.base import masked_mean
from slipwarp.networks import PyramidNetwork
from slipwarp.networks.levels import every_second, halved
from slipwarp.training.samples import Sample

EARLIER_STAGES = 0.5


class BreathingObjective(nn.Module):
    """Similarity + regulariser + `truth_weight` times the error in voxels where the motion is known.

    A `PyramidNetwork` pays it after every update, at that update's resolution. Both losses see cubic voxels of
    size 1, so their units are voxels.
    """

    def __init__(self, similarity: nn.Module, regulariser: nn.Module, truth_weight: float = 0.0) -> None:
        super().__init__()
        self.similarity, self.regulariser, self.truth_weight = similarity, regulariser, truth_weight

    def forward(self, network: nn.Module, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        """The terms to add up, and for a picture the first sample's moving, warped and fixed scans."""
        image, masks, truth, weight = (batch[key] for key in ("image", "masks", "truth", "truth_weight"))
        fields = network.stages(image, masks) if isinstance(network, PyramidNetwork) else [precise(network(image))]
        known, rows, pictures = masks[:, 1:], [], []
        for stage, ddf in enumerate(reversed(fields)):
            while image.shape[2:] != ddf.shape[2:]:
                image, known = halved(image), halved(known)
                truth, weight = every_second(truth) / 2, every_second(weight)
            warped = sample(image[:, :1], ddf)
            terms = [self.similarity(warped, image[:, 1:], known), self.regulariser(ddf)]
            if self.truth_weight:
                error = ((ddf - truth).square().sum(1, keepdim=True) + 1e-4).sqrt()
                terms.append(self.truth_weight * masked_mean(error, weight).mean())
            rows.append(torch.stack(terms) * (EARLIER_STAGES if stage else 1))
            pictures.append(torch.stack([image[0, 0], warped[0, 0].detach(), image[0, 1]]))
        return dict(zip(("similarity", "regulariser", "truth"), torch.stack(rows).sum(0), strict=False)), pictures[0]
