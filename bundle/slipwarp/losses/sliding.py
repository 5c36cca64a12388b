"""Couples the two sides of a sliding surface."""

from monai.utils import LossReduction
from torch import Tensor, nn

from slipwarp.kernels import precise
from slipwarp.losses.base import reduced


class SlidingLoss(nn.Module):
    """The cost of the jump between two fields, per area of their interface and per volume of the whole.

    Args:
        gap: the weight of the jump along the normal, which opens a gap or an overlap.
        slip: the weight of the whole jump where the surface may slide.
        stuck: what is added to `slip` where it may not.
        smoothing_mm: smaller jumps cost their square, larger ones their length.
    """

    def __init__(
        self,
        gap: float = 0.06,
        slip: float = 0.005,
        stuck: float = 0.05,
        smoothing_mm: float = 0.5,
        reduction: LossReduction | str = "mean",
    ) -> None:
        super().__init__()
        if smoothing_mm <= 0:
            raise ValueError("smoothing_mm must be positive, or a jump of zero has no gradient.")
        self.gap, self.slip, self.stuck, self.smoothing_mm = gap, slip, stuck, smoothing_mm
        self.reduction = LossReduction(reduction)

    def forward(self, jump_mm: Tensor, normals: Tensor, area: Tensor, attached: Tensor) -> Tensor:
        """(B, 3, ...) jumps and unit normals; (B, 1, ...) area per volume in 1/mm, and attachment from 0 to 1.

        One sample may also come as (3, ...) and (...).
        """
        jump_mm, normals, area, attached = (precise(tensor) for tensor in (jump_mm, normals, area, attached))
        batched, e = area.ndim == jump_mm.ndim, self.smoothing_mm
        across = ((jump_mm * normals).sum(int(batched), keepdim=True).square() + e**2).sqrt() - e
        whole = (jump_mm.square().sum(int(batched), keepdim=True) + e**2).sqrt() - e
        costs = area * (self.gap * across + (self.slip + self.stuck * attached) * whole)
        return reduced(costs.flatten(1).mean(1), self.reduction)
