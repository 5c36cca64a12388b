"""The figures that need no ground truth."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from slipwarp.anatomy import TISSUE_HU, body_and_lungs, foreground, in_hounsfield, kind_of
from slipwarp.errors import InputError
from slipwarp.geometry import AIR_HU, Field, Grid, Image
from slipwarp.geometry.extent import contains
from slipwarp.metrics import jacobian_figures
from slipwarp.metrics.consistency import inverse_consistency, sample_points
from slipwarp.metrics.pleura import slip_at_pleura

_BODY_SPACING_MM, _LUNG_SPACING_MM = 1.5, 3.0
_DENSEST_HU = 1000


def field_figures(field: Field, fixed: Image | None, moving: Grid | None, backward: Field | None) -> dict[str, float]:
    """Within the fixed scan's body, or without that scan over the field's whole grid."""
    if fixed is None:
        fixed = Image(torch.zeros(1).expand(field.grid.shape), field.grid)
        body, lungs = Image(torch.ones(1, 1, 1), field.grid.axial().resized((1, 1, 1))), None
    else:
        fixed = in_hounsfield(fixed)
        body, lungs = _masks(fixed)
    on_scan = field if field.grid.matches(fixed.grid) else field.resampled(fixed.grid)
    figures = jacobian_figures(on_scan, fixed, body, None)
    if moving is not None and len(points := sample_points(field.grid, body)):
        figures["out_of_view_pct"] = 100 * float(np.mean(~contains(moving, field.map_points(points))))
    if lungs is not None:  # A lung that the scan's edge cuts open is no hole in the body.
        body = replace(body, values=torch.maximum(body.values, lungs.rescaled(body.grid).values))
        figures |= jacobian_figures(on_scan, fixed, body, lungs) | {"folding_pct": figures["folding_pct"]}
        figures |= slip_at_pleura(field, lungs).figures()
    figures |= inverse_consistency(field, None, body)
    return figures | ({} if backward is None else inverse_consistency(field, backward, body))


def _masks(scan: Image) -> tuple[Image, Image | None]:
    """The body and any lungs. In CT the body is a plain threshold with holes filled, which anyone can reproduce."""
    slices, lungs = scan.axial(), None
    if kind_of(scan) == "ct":
        # Padding and metal would spread when averaged.
        slices = replace(slices, values=slices.values.clamp(int(AIR_HU), _DENSEST_HU)).coarsened(_BODY_SPACING_MM)
        body = torch.from_numpy(
            np.stack([ndimage.binary_fill_holes(s) for s in (slices.values > TISSUE_HU).cpu().numpy()])
        )
        small = slices.coarsened(_LUNG_SPACING_MM)
        lungs = Image(body_and_lungs(small)[1].float().cpu(), small.grid)
    else:
        slices = slices.coarsened(_LUNG_SPACING_MM)
        body = foreground(slices).cpu()
    if not body.any():
        raise InputError(f"Cannot use {scan.name}: it shows only air.")
    return Image(body.float(), slices.grid), lungs if lungs and lungs.values.any() else None
