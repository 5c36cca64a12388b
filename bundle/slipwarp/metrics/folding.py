"""Where a field turns tissue inside out."""

import torch
from scipy import ndimage

from slipwarp.anatomy import bounding_box, inside_pleura
from slipwarp.geometry import Field, Image


def jacobian_figures(field: Field, fixed: Image, body: Image, lungs: Image | None) -> dict[str, float]:
    """The Jacobian determinant's 1st and 99th percentiles and its share that is not positive, in the body.

    A true slip across a staircase of voxels counts as folding, so `folding_off_wall_pct` leaves out two voxels
    to either side of the lungs' surface. `body` and `lungs` are in the fixed scan's axial slices.
    """
    fixed = fixed.axial()
    determinant = Image(field.jacobian_determinant(), field.grid).axial().values.cpu()
    inside = (body.rescaled(fixed.grid).values > 0.5).cpu()
    off_wall = inside.clone()
    if lungs is not None:
        box = bounding_box(lungs, 6 + 2 * fixed.grid.spacing_mm.max(), fixed.grid)
        lung = inside_pleura(fixed.cropped(box), lungs).cpu().numpy()
        wall = ndimage.binary_dilation(lung, iterations=2) & ~ndimage.binary_erosion(lung, iterations=2)
        off_wall[box] &= torch.from_numpy(~wall)
    folded = determinant <= 0
    step = max(1, round((inside.numel() / 2e5) ** (1 / 3)))
    some = determinant[::step, ::step, ::step][inside[::step, ::step, ::step]]
    low, high = some.quantile(torch.tensor([0.01, 0.99])).tolist() if len(some) else (1.0, 1.0)
    return {
        "folding_pct": 100 * int((folded & inside).count_nonzero()) / max(1, int(inside.count_nonzero())),
        "folding_off_wall_pct": 100 * int((folded & off_wall).count_nonzero()) / max(1, int(off_wall.count_nonzero())),
        "jacobian_p1": low,
        "jacobian_p99": high,
    }
