"""Where a field turns tissue inside out, or changes its volume beyond belief."""

from collections.abc import Iterator

import torch
from torch import Tensor

from slipwarp.anatomy import bounding_box, inside_pleura
from slipwarp.geometry import Field, Image

EXTREME_FACTOR = 8.0
"""Twice or half the length in every direction. From full inhale to full exhale, lung shrinks about fourfold."""
_WALL_VOXELS = 2
_SLAB_VOXELS = 2**23
_SAMPLES = 2e5


def jacobian_figures(field: Field, fixed: Image, body: Image, lungs: Image | None) -> dict[str, float]:
    """The Jacobian determinant in the body: percentiles, and the shares that are not positive or are extreme.

    A true slip across a staircase of voxels counts as folding, so `folding_off_wall_pct` and `extreme_volume_pct`
    leave out two voxels to either side of the lungs' surface. `body` and `lungs` are in the fixed scan's axial slices.
    """
    step = max(1, round((fixed.values.numel() / _SAMPLES) ** (1 / 3)))
    counts, samples, plane = torch.zeros(5, dtype=torch.int64), [], 0
    for determinant, inside, off_wall in _slabs(field, fixed, body, lungs):
        folded = determinant <= 0
        extreme = ((determinant < 1 / EXTREME_FACTOR) ^ folded) | (determinant > EXTREME_FACTOR)
        masks = inside, inside & folded, off_wall, off_wall & folded, off_wall & extreme
        counts += torch.stack([mask.count_nonzero() for mask in masks]).cpu()
        some = slice(-plane % step, None, step), slice(None, None, step), slice(None, None, step)
        samples.append(determinant[some][inside[some]].cpu())
        plane += len(determinant)
    in_body, folded_in_body, off, folded_off, extreme_off = counts.tolist()
    values = torch.cat(samples)
    low, median, high = values.quantile(values.new_tensor([0.01, 0.5, 0.99])).tolist() if len(values) else (1.0,) * 3
    return {
        "folding_pct": 100 * folded_in_body / max(1, in_body),
        "folding_off_wall_pct": 100 * folded_off / max(1, off),
        "extreme_volume_pct": 100 * extreme_off / max(1, off),
        "jacobian_p1": low,
        "jacobian_median": median,
        "jacobian_p99": high,
    }


def _slabs(field: Field, fixed: Image, body: Image, lungs: Image | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """From feet to head, a few axial slices at a time: the determinant, the body, and the body off the wall."""
    margin_mm = (_WALL_VOXELS + 1) * fixed.grid.spacing_mm.max()
    around = bounding_box(body, margin_mm, fixed.grid)
    (axis, *_), flips = fixed.grid.axial_order()
    planes = range(fixed.grid.shape[axis])[around[axis]][:: -1 if 0 in flips else 1]
    count = max(8, _SLAB_VOXELS * fixed.grid.shape[axis] // fixed.values.numel())
    for start in range(0, len(planes), count):
        halo = min(start, _WALL_VOXELS)
        taken, box = planes[start - halo : start + count + _WALL_VOXELS], list(around)
        box[axis] = slice(min(taken), max(taken) + 1)
        ct = fixed.cropped(tuple(box))
        determinant = Image(Field(field.vectors_mm[:, *box], ct.grid).jacobian_determinant(), ct.grid).axial()
        off_wall = inside = (body.rescaled(determinant.grid).values > 0.5).to(determinant.values.device)
        if lungs is not None:
            ct, off_wall = ct.axial(), inside.clone()
            near = bounding_box(lungs, 6 + margin_mm, ct.grid)
            if ct.values[near].numel():
                lung = inside_pleura(ct.cropped(near), lungs).to(inside.device)
                off_wall[near] &= ~(_grown(lung, False) & _grown(~lung, True))
        own = slice(halo, halo + count)
        yield determinant.values[own].nan_to_num_(0, 0, 0), inside[own], off_wall[own]


def _grown(mask: Tensor, beyond: bool) -> Tensor:
    """SciPy's `binary_dilation` with `border_value=beyond`, which would take seconds on a full-size scan."""
    for _ in range(_WALL_VOXELS):
        before, mask = mask, mask.clone()
        for axis in range(3):
            source, target = before.movedim(axis, 0), mask.movedim(axis, 0)
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
            target[[0, -1]] |= beyond
    return mask
