"""Body and lung masks by thresholds. Every function takes a stack of axial slices (`Image.axial`)."""

from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slipwarp.anatomy.field_of_view import depth_in_round_view_mm, is_shaded
from slipwarp.anatomy.intensity import TISSUE_HU
from slipwarp.anatomy.masses import wall_masses
from slipwarp.geometry import Grid, Image
from slipwarp.kernels import blur

_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
_COUCH_MM = 3.0  # A blur that dissolves a couch's shell and spares a thin chest wall.
_DENSER_THAN_AIR_HU = -960.0
_VIEW_EDGE_MM = 9.0  # Padding blurs this far into a round view.
_SMALLEST_LUNG_ML = 100.0
_VESSEL_MM = 3.0


def body_and_lungs(ct: Image) -> tuple[Tensor, Tensor]:
    """Boolean masks of the body with its cavities but without the couch, and of the lungs with what they hold."""
    hu, spacing_mm = ct.values.cpu(), ct.grid.spacing_mm
    tissue = hu > TISSUE_HU
    couch_sigma = np.array([0, 1, 1]) * np.maximum(_COUCH_MM / spacing_mm, 0.8)
    core = large_parts(blur(tissue, couch_sigma) > 0.75, share=0.05)
    solid = tissue & (blur(core, couch_sigma) > 0.1)
    view, denser = _round_view(Image(hu, ct.grid)), hu > _DENSER_THAN_AIR_HU
    enclosed, possible = _cavities(denser, solid, view)
    # A region that is cut open and denser than air is lung, or else a mattress or a vacuum cushion.
    lungs = _lungs(Image(hu, ct.grid), (enclosed if view is None else possible) & ~tissue, enclosed, denser)
    seen_whole = lungs.any() and not (lungs[:, [0, -1]].any() or lungs[:, :, [0, -1]].any())
    body = solid | (enclosed | lungs if seen_whole else possible)
    return body.to(ct.values.device), lungs.to(ct.values.device)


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


def large_parts(mask: Tensor, share: float) -> Tensor:
    """The connected parts that have at least `share` of the largest one's size."""
    labels = ndimage.label(mask.numpy())[0]
    sizes = torch.bincount(torch.from_numpy(labels).flatten()).numpy()
    sizes[0] = 0
    return _chosen(sizes > share * sizes.max(), labels)


def _chosen(table: np.ndarray, labels: np.ndarray) -> Tensor:
    """`table[labels]`, which NumPy would begin by widening every label."""
    return torch.from_numpy(table).index_select(0, torch.from_numpy(labels).flatten()).view(labels.shape)


def _round_view(ct: Image) -> np.ndarray | None:
    """The pixels well inside a round view that cuts the body. Under shading, its dark rim would pass for lung."""
    depth = depth_in_round_view_mm(ct)
    if depth is None or is_shaded(ct, Image(torch.from_numpy(depth > 0).expand(ct.grid.shape), ct.grid)):
        return None
    return depth > _VIEW_EDGE_MM


def _lungs(ct: Image, dark: Tensor, enclosed: Tensor, denser: Tensor) -> Tensor:
    """The large dark parts with their vessels and tumours. Beside lung, parts of pure air are trapped outside it."""
    spacing_mm, lungs = ct.grid.spacing_mm, torch.zeros_like(dark)
    if not dark.any():
        return lungs
    box = bounding_box(Image(dark, ct.grid), 6 * _VESSEL_MM, ct.grid)
    inside = dark[box].numpy()
    labels = ndimage.label(inside)[0]
    members = labels[inside]
    sizes = np.bincount(members)
    large = np.bincount(members, enclosed[box].numpy()[inside]) > 1000 * _SMALLEST_LUNG_ML / spacing_mm.prod()
    dense = large & (np.bincount(members, denser[box].numpy()[inside]) > 0.2 * sizes)
    large = dense if dense.any() else large
    if large.any():
        air = _chosen(large & (sizes > 0.15 * sizes[large].max()), labels)
        filled = air | (blur(blur(air, _VESSEL_MM / spacing_mm) > 0.15, _VESSEL_MM / spacing_mm) > 0.9)
        lungs[box] = _without_holes(filled | wall_masses(ct.cropped(box), filled))
    return lungs


def _without_holes(mask: Tensor) -> Tensor:
    """As `binary_fill_holes`, which takes many times as long."""
    labels = ndimage.label(np.pad(~mask.numpy(), 1, constant_values=True))[0]
    return torch.from_numpy(labels[1:-1, 1:-1, 1:-1] != labels[0, 0, 0])


def _cavities(denser: Tensor, solid: Tensor, view: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """In each slice, the regions that the body encloses, and those that may belong to it.

    A region that the edge of the image or of a round view cuts open counts as enclosed if tissue makes up most of
    its outline, and as possible if it is denser than air.
    """
    view = np.ones(solid.shape[1:], bool) if view is None else view
    labels, count = ndimage.label(~solid.numpy() & view, _IN_PLANE)

    def total(where: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(where.ravel(), None if weights is None else weights.ravel(), count + 1)

    on_edge = total(labels[:, view & ~ndimage.binary_erosion(view)])
    pairs = (
        (labels[:, 1:], labels[:, :-1], view[1:] & view[:-1]),
        (labels[..., 1:], labels[..., :-1], view[:, 1:] & view[:, :-1]),
    )
    on_tissue = sum(total(np.maximum(a, b)[(a != b) & inside]) for a, b, inside in pairs)
    few_labels = labels[:, ::2, ::2]
    air_like = total(few_labels, ~denser.numpy()[:, ::2, ::2]) / np.maximum(total(few_labels), 1)
    enclosed = (on_edge == 0) | ((on_edge < 0.6 * on_tissue) & (air_like < 0.9))
    possible = enclosed | (air_like < 0.5)
    enclosed[0] = possible[0] = False
    return _chosen(enclosed, labels), _chosen(possible, labels)
