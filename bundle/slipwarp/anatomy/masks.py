"""Body and lung masks by thresholds. Every function takes a stack of axial slices (`Image.axial`)."""

from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slipwarp.anatomy.intensity import TISSUE_HU
from slipwarp.geometry import Grid, Image
from slipwarp.kernels import blur

_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
_COUCH_MM = 3.0  # A blur that dissolves a couch's shell and spares a thin chest wall.
_DENSER_THAN_AIR_HU = -960.0
_SMALLEST_LUNG_ML = 100.0
_VESSEL_MM = 3.0


def body_and_lungs(ct: Image) -> tuple[Tensor, Tensor]:
    """Boolean masks of the body with its cavities but without the couch, and of the lungs with their vessels."""
    hu, spacing_mm = ct.values.cpu(), ct.grid.spacing_mm
    tissue = hu > TISSUE_HU
    couch_sigma = np.array([0, 1, 1]) * np.maximum(_COUCH_MM / spacing_mm, 0.8)
    core = large_parts(blur(tissue, couch_sigma) > 0.75, share=0.05)
    solid = tissue & (blur(core, couch_sigma) > 0.1)
    enclosed, possible = _cavities(hu, solid)
    air = large_parts(enclosed & ~tissue, share=0.15, voxels=1000 * _SMALLEST_LUNG_ML / spacing_mm.prod())
    lungs = air | (blur(blur(air, _VESSEL_MM / spacing_mm) > 0.15, _VESSEL_MM / spacing_mm) > 0.9)
    return (solid | possible).to(ct.values.device), lungs.to(ct.values.device)


def foreground(image: Image) -> Tensor:
    """The body in MR or PET: what is clearly brighter than the background, and what that encloses."""
    values = blur(image.values.cpu(), 1.0)
    low = values.min()
    bright = values > low + 0.2 * (values.mean() - low)
    return torch.from_numpy(ndimage.binary_fill_holes(bright.numpy(), _IN_PLANE)).to(image.values.device)


def bounding_box(mask: Image, margin_mm: float, grid: Grid) -> tuple[slice, ...]:
    """The voxels of `grid` that lie within a margin of the box around a mask that is not empty."""
    array = mask.values.cpu().numpy() > 0
    spans = np.array([np.flatnonzero(array.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))])
    corners = grid.to_index(mask.grid.to_world(list(product(*(spans + np.array([-0.5, 0.5]))))))
    margin = margin_mm / grid.spacing_mm + 0.01  # The excess keeps rounding in the header from deciding a tie.
    starts, stops = np.ceil(corners.min(0) - margin), np.floor(corners.max(0) + margin) + 1
    return tuple(
        slice(max(0, int(a)), min(n, max(0, int(b)))) for a, b, n in zip(starts, stops, grid.shape, strict=True)
    )


def large_parts(mask: Tensor, share: float, voxels: float = 0) -> Tensor:
    """The connected parts that have at least `share` of the largest one's size, and at least `voxels`."""
    labels = torch.from_numpy(ndimage.label(mask.numpy())[0]).flatten()
    sizes = torch.bincount(labels)
    sizes[0] = 0
    return (sizes > max(share * sizes.max().item(), voxels)).index_select(0, labels).view(mask.shape)


def _cavities(hu: Tensor, solid: Tensor) -> tuple[Tensor, Tensor]:
    """In each slice, the regions that the body encloses, and those that may belong to it.

    A region that the image's edge cuts open counts as enclosed if tissue makes up most of its outline, and as
    possible if it is denser than air.
    """
    labels, count = ndimage.label(~solid.numpy(), _IN_PLANE)

    def total(where: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(where.ravel(), None if weights is None else weights.ravel(), count + 1)

    on_edge = total(labels[:, [0, -1]]) + total(labels[:, :, [0, -1]])
    pairs = (labels[:, 1:], labels[:, :-1]), (labels[:, :, 1:], labels[:, :, :-1])
    on_tissue = sum(total(np.maximum(a, b)[a != b]) for a, b in pairs)
    few_labels, few_hu = labels[:, ::2, ::2], hu.numpy()[:, ::2, ::2]
    air_like = total(few_labels, few_hu < _DENSER_THAN_AIR_HU) / np.maximum(total(few_labels), 1)
    enclosed = (on_edge == 0) | ((on_edge < 0.6 * on_tissue) & (air_like < 0.9))
    enclosed[0] = False
    return torch.from_numpy(enclosed.take(labels)), torch.from_numpy((enclosed | (air_like < 0.5)).take(labels))
