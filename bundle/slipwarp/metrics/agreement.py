"""How alike two scans look, which needs no ground truth."""

from slipwarp.geometry import Field, Image
from slipwarp.losses import LocalCorrelationLoss

_SPACING_MM = 4.0


def local_correlation_gain(field: Field, fixed: Image, moving: Image, body: Image) -> tuple[float, float]:
    """The mean local correlation in the body at 4 mm, before and after. `body` has the axes of `fixed`."""
    fixed, moving = fixed.coarsened(_SPACING_MM), moving.axial().coarsened(_SPACING_MM)
    mask, loss = body.rescaled(fixed.grid).values[None, None], LocalCorrelationLoss(2.0, noise=10.0, stride=2)
    before, after = (
        1 - loss(image.values[None, None], fixed.values[None, None], mask, fixed.grid.spacing_mm.tolist()).item()
        for image in (moving.resampled(fixed.grid, fill=-1024), field.resampled(fixed.grid).warp(moving))
    )
    return before, after
