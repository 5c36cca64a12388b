"""Mutual information."""

import torch
from monai.utils import LossReduction
from torch import Tensor

from slipwarp.kernels import joint_histogram
from slipwarp.losses.base import ImageLoss, mask_for


class MutualInformationLoss(ImageLoss):
    """Minus the mutual information in nats, from -log(bins) to 0. It does not depend on spacing.

    Args:
        value_range: the intensities that the bins span. By default, each image's own range within the mask.
    """

    uses_spacing = False

    def __init__(
        self, bins: int = 32, value_range: tuple[float, float] | None = None, reduction: LossReduction | str = "mean"
    ) -> None:
        super().__init__(None, reduction)
        if bins < 4 or (value_range is not None and value_range[0] >= value_range[1]):
            raise ValueError("bins must be at least 4, and value_range must run from low to high.")
        self.bins, self.value_range = bins, value_range

    def per_sample(self, pred: Tensor, target: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        a, b, weight = (tensor.flatten(0, 1).flatten(1) for tensor in (pred, target, mask_for(pred, mask)))
        counts = joint_histogram(self._unit(a, weight), self._unit(b, weight), weight, self.bins)
        joint = counts / counts.sum((1, 2), keepdim=True).clamp(min=1e-6)
        independent = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
        information = (joint * torch.log((joint + 1e-10) / (independent + 1e-10))).sum((1, 2))
        return -information.clamp(min=0).view(len(pred), -1).mean(1)

    def _unit(self, values: Tensor, weight: Tensor) -> Tensor:
        if self.value_range is not None:
            return (values - self.value_range[0]) / (self.value_range[1] - self.value_range[0])
        member = values.detach().gather(1, weight.argmax(1, keepdim=True))
        low, high = torch.where(weight > 0, values.detach(), member).aminmax(dim=1, keepdim=True)
        return (values - low) / (high - low).clamp(min=1e-6)
