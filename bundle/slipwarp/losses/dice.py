"""Overlap of label maps."""

from monai.utils import LossReduction
from torch import Tensor

from slipwarp.kernels.overlap import overlap_sums
from slipwarp.losses.base import ImageLoss, masked_mean


class DiceLoss(ImageLoss):
    """1 - soft Dice, from 0 to 1, averaged over channels that each hold one organ. It does not depend on spacing.

    Unlike MONAI's, it skips an organ that `target` lacks within the mask: unlabelled is not absent.

    Args:
        squared: sum squares in the denominator, so that equal soft maps cost nothing.
    """

    uses_spacing = False

    def __init__(self, squared: bool = False, reduction: LossReduction | str = "mean") -> None:
        super().__init__(None, reduction)
        self.squared = squared

    def per_sample(self, pred: Tensor, target: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        weights = None if mask is None else mask.expand(len(pred), -1, *pred.shape[2:]).flatten(2)
        shared, size_a, size_b = overlap_sums(pred.flatten(2), target.flatten(2), weights, self.squared)
        return masked_mean(1 - 2 * shared / (size_a + size_b).clamp(min=1e-6), (size_b > 0).to(shared))
