"""Overlap of label maps."""

from torch import Tensor

from slipwarp.losses.base import ImageLoss, masked_mean


class DiceLoss(ImageLoss):
    """1 - soft Dice, from 0 to 1, averaged over channels that each hold one organ. It does not depend on spacing.

    Unlike MONAI's, it skips an organ that `target` lacks within the mask: unlabelled is not absent.
    """

    uses_spacing = False

    def per_sample(self, pred: Tensor, target: Tensor, mask: Tensor, spacing_mm: tuple[float, ...]) -> Tensor:
        a, b = pred.clamp(0, 1) * mask, target.clamp(0, 1)
        shared, size_a, size_b = (tensor.flatten(2).sum(2) for tensor in (a * b, a, b * mask))
        return masked_mean(1 - 2 * shared / (size_a + size_b).clamp(min=1e-6), (size_b > 0).to(a))
