"""A stand-in for MONAI's correlation loss."""

from monai.losses.image_dissimilarity import kernel_dict
from monai.utils import LossReduction, look_up_option
from torch import Tensor, nn

from slipwarp.kernels import precise
from slipwarp.kernels.squared_correlation import squared_correlation
from slipwarp.losses.base import reduced


class LocalNormalizedCrossCorrelationLoss(nn.Module):
    """Minus the squared local correlation, from -1 to 0, with the arguments and numbers of MONAI's class.

    It differs only where MONAI's numbers are rounding noise: a window of constant HU counts as flat, and autocast
    leaves it in float32. With reduction "none" it gives a value for each voxel. For masks and anisotropic voxels,
    see `LocalCorrelationLoss`.

    Args:
        kernel_type: "rectangular", "triangular" or "gaussian".
        smooth_nr: added to the squared covariance, as a sum over the window.
        smooth_dr: the least that each variance counts as, as a sum over the window.
    """

    def __init__(
        self,
        spatial_dims: int = 3,
        kernel_size: int = 3,
        kernel_type: str = "rectangular",
        reduction: LossReduction | str = "mean",
        smooth_nr: float = 0.0,
        smooth_dr: float = 1e-5,
    ) -> None:
        super().__init__()
        if spatial_dims not in (1, 2, 3) or kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError("spatial_dims must be 1, 2 or 3, and kernel_size positive and odd.")
        self.spatial_dims, self.reduction = spatial_dims, LossReduction(reduction)
        self.smooth_nr, self.smooth_dr = float(smooth_nr), float(smooth_dr)
        self.taps = look_up_option(kernel_type, kernel_dict)(kernel_size).tolist()

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        if pred.ndim != self.spatial_dims + 2 or pred.shape != target.shape:
            raise ValueError(
                f"Expected two images of one shape with {self.spatial_dims} spatial axes, "
                f"got {tuple(pred.shape)} and {tuple(target.shape)}."
            )
        absent, volume = 3 - self.spatial_dims, sum(self.taps) ** self.spatial_dims
        a, b = (precise(image).reshape(-1, *[1] * absent, *pred.shape[2:]) for image in (pred, target))
        windows = [[1.0]] * absent + [self.taps] * self.spatial_dims
        scores = squared_correlation(a, b, windows, self.smooth_nr / volume**2, self.smooth_dr / volume)
        return -reduced(scores.view(pred.shape), self.reduction)
