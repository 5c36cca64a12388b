"""What the lung networks minimise."""

from torch import Tensor, nn

from slipwarp.kernels import precise
from slipwarp.losses.base import masked_mean
from slipwarp.networks import PyramidNetwork
from slipwarp.networks.levels import every_second
from slipwarp.training.levels import Outcome, summed_over_updates
from slipwarp.training.samples import Sample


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
        truths = [(truth, weight)]

        def terms(of: Outcome) -> dict[str, Tensor]:
            row = {
                "similarity": self.similarity(of.warped, of.fixed, of.known),
                "regulariser": self.regulariser(of.ddf),
            }
            if self.truth_weight:
                while len(truths) <= of.halvings:
                    truths.append((every_second(truths[-1][0]) / 2, every_second(truths[-1][1])))
                error = ((of.ddf - truths[-1][0]).square().sum(1, keepdim=True) + 1e-4).sqrt()
                row["truth"] = self.truth_weight * masked_mean(error, truths[-1][1]).mean()
            return row

        return summed_over_updates(terms, fields, image[:, :1], image[:, 1:], masks[:, 1:])
