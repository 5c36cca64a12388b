"""Organ maps of a scan, from the organ head or from the user's labels."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.grid import linear_in_index
from slipwarp.inferers.scan import Scan
from slipwarp.kernels.operators import has_bfloat16, native_precision
from slipwarp.networks import OrganHead

SPACING_MM = 3.0
"""The voxel size that the organ head works at."""
_ORDINARY_SECTION_MM2 = 72_000  # The median of the training scans.


def body_frame(body: Image) -> np.ndarray:
    """The 4x4 transform from LPS mm to (superior, posterior, left) in body radii about the body's axis."""
    outline = body.values.sum(0).cpu().numpy()
    centre = np.array(ndimage.center_of_mass(outline))
    spreads = [
        np.average((np.arange(n) - c) ** 2, weights=outline.sum(1 - a)) ** 0.5
        for a, (n, c) in enumerate(zip(outline.shape, centre, strict=True))
    ]
    return np.linalg.inv(body.grid.reindexed((1, 1, 1), (0, *centre), (1, *(2 * np.maximum(spreads, 1)))).affine)


def organ_input(ct: Image, frame: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    """The organ head's three channels."""
    places = linear_in_index(torch.from_numpy(frame @ ct.grid.affine)[1:3].to(ct.values), ct.grid.shape)
    return torch.cat([(ct.values[None] / 1000).clamp_(-1, 1).to(dtype), places.to(dtype)])


@torch.no_grad()
def organ_probabilities(scan: Scan, head: OrganHead) -> tuple[Tensor, Grid]:
    """(organs, X, Y, Z) from 0 to 1, and their grid."""
    # The head knows adults of ordinary build, so a slighter body is magnified to theirs.
    area_mm2 = scan.body.values.sum((1, 2)).quantile(0.75).item() * scan.body.grid.spacing_mm[1:].prod()
    scale = np.clip((area_mm2 / _ORDINARY_SECTION_MM2) ** 0.5, 0.75, 1)
    ct = scan.image.rescaled(scan.image.grid.respaced(SPACING_MM * scale))
    device = head.logits.weight.device
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32  # From the start, which halves every copy.
    with native_precision(device):
        logits = head(organ_input(ct, body_frame(scan.body), dtype)[None].to(device))
    return logits[0].softmax(0)[1:], ct.grid
