"""Finds the shared anatomy of two scans by trying every shift at once."""

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from slipwarp.geometry import Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import blur

_SPACING_MM = 10.0
_LEAST_OVERLAP = 0.2  # Of the smaller body. A sliver of overlap correlates well by chance.


def best_translation(fixed: Scan, moving: Scan) -> np.ndarray:
    """The 4x4 shift with the highest masked correlation of the scans' detail, by FFT."""
    spacing = min(_SPACING_MM, fixed.image.grid.extent_mm.mean() / 16)
    grids = [_box(scan.image.grid, fixed.image.grid.direction, spacing) for scan in (fixed, moving)]
    size = [next_fast_len(m + n, real=True) for m, n in zip(grids[0].shape, grids[1].shape, strict=True)]
    same_contrast = fixed.hounsfield and moving.hounsfield
    first, second = (_features(scan, grid, same_contrast) for scan, grid in zip((fixed, moving), grids, strict=True))
    a, b = (torch.fft.rfftn(features, size, (1, 2, 3)) for features in (first, second))
    cross, energy_a, energy_b, overlap = torch.fft.irfftn(a.conj() * b[[0, 2, 1, 3]], size, (1, 2, 3))
    overlap = overlap / torch.minimum(first[3].sum(), second[3].sum())
    score = cross / (energy_a * energy_b).clamp(min=1e-6).sqrt() * overlap.clamp(min=0) ** 0.25
    peak = np.array(
        np.unravel_index(score.masked_fill(overlap < _LEAST_OVERLAP * overlap.max(), -1).argmax().item(), size)
    )
    shift = np.where(peak < grids[1].shape, peak, peak - size)
    transform = np.eye(4)
    transform[:3, 3] = grids[1].to_world(shift) - grids[0].origin_mm
    return transform


def _box(grid: Grid, direction: np.ndarray, spacing_mm: float) -> Grid:
    """A grid with the given axes that covers `grid`."""
    shape = np.ceil(np.abs(direction.T @ grid.direction) @ grid.extent_mm / spacing_mm - 0.01).astype(int)
    return Grid.regular(shape, spacing_mm, grid.centre_mm - direction @ ((shape - 1) / 2 * spacing_mm), direction)


def _features(scan: Scan, grid: Grid, signed: bool) -> Tensor:
    """Masked detail, its square, the mask, and the body."""
    small = scan.image.coarsened(grid.spacing_mm[0])
    weight = Image(scan.weight(small.grid), small.grid).resampled(grid, fill=0).values
    values = small.resampled(grid).values / 1000

    def detail(volume: Tensor) -> Tensor:
        return volume - blur(volume * weight, 2.0) / blur(weight, 2.0).clamp(min=1e-3)

    # Across modalities only the edges' places agree, not their signs.
    values = detail(values) if signed else detail(torch.stack(torch.gradient(values)).norm(dim=0))
    return torch.stack([weight * values, weight * values**2, weight, weight * scan.body.resampled(grid, fill=0).values])
