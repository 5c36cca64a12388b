"""Local cross-correlation."""

import math

from monai.utils import LossReduction
from torch import Tensor

from slipwarp.kernels import gaussian_taps, local_correlation, window_matrix
from slipwarp.losses.base import ImageLoss, Spacing, mask_for, masked_mean


class LocalCorrelationLoss(ImageLoss):
    """1 - the mean correlation in local windows. The range is 0 to 2, or 0 to 1 if squared; equal images give 0.

    The defaults are the unsquared Gaussian form. `window=9, squared=True` is the discontinuity paper's
    equation 2. Sizes are in voxels of the same volume as the image's but cubic, so that a window is about as
    long on each axis. Voxels outside the mask enter no window.

    Args:
        sigma: of the Gaussian window.
        window: the width of a box window, to use in its place.
        noise: contrast weaker than this, in the images' unit, counts as flat.
        stride: centre a window on every n-th voxel only, which is faster.
    """

    def __init__(
        self,
        sigma: float = 1.5,
        window: int | None = None,
        squared: bool = False,
        noise: float = 1e-3,
        stride: int = 1,
        spacing_mm: Spacing = None,
        reduction: LossReduction | str = "mean",
    ) -> None:
        super().__init__(spacing_mm, reduction)
        if min(sigma, noise, stride) <= 0 or (window is not None and (window < 3 or window % 2 == 0)):
            raise ValueError("sigma, noise and stride must be positive, and window odd and at least 3.")
        self.sigma, self.window, self.squared, self.noise, self.stride = sigma, window, squared, noise, stride

    def per_sample(self, pred: Tensor, target: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        cube = math.prod(spacing_mm) ** (1 / 3)
        windows = [self._window(n, round(cube / step, 2)) for n, step in zip(pred.shape[2:], spacing_mm, strict=True)]
        a, b, weights = (tensor.flatten(0, 1) for tensor in (pred, target, mask_for(pred, mask)))
        maps = local_correlation(a, b, weights, windows, self.noise**2)
        correlation, mass = maps.view(2, len(pred), -1)
        correlation = correlation.square() if self.squared else correlation
        return masked_mean(1 - correlation, mass.detach()).clamp(min=0)

    def _window(self, size: int, scale: float) -> Tensor:
        if self.window is None:
            taps = gaussian_taps(self.sigma * scale)
        else:
            taps = (1.0,) * (2 * max(1, round((self.window * scale - 1) / 2)) + 1)
        return window_matrix(size, taps, min(self.stride, len(taps) // 2 + 1))
