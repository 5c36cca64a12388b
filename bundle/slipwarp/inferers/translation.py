"""Finds the shared anatomy of two scans by trying every shift at once."""

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from slipwarp.geometry import Grid
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.scan import Maps, Scan
from slipwarp.kernels import blur, central_differences

_SPACING_MM = 10.0
_LEAST_OVERLAP = 0.2  # Of the most that the bodies can overlap. A sliver of overlap correlates well by chance.
_HALF_TURNS = (2, 3), (1, 3), (1, 2)
_SURE_SCORE = 0.85  # One patient's scans score about 0.9, and under 0.6 the wrong way round.
_TURN_GAIN = 0.7  # A half turn must leave no more than this share of the mismatch.


def best_translation(fixed: Scan, moving: Scan) -> np.ndarray:
    """The 4x4 shift with the highest masked correlation of the scans' detail and organ maps, by FFT.

    If that match is poor, half turns are tried too: a header may call a prone patient supine, or feet first head first.
    """
    fixed, moving = (scan.unmasked or scan for scan in (fixed, moving))
    spacing = min(_SPACING_MM, fixed.image.grid.extent_mm.mean() / 16)
    grids = [_box(scan.image.grid, fixed.image.grid.direction, spacing) for scan in (fixed, moving)]
    size = [next_fast_len(m + n, real=True) for m, n in zip(grids[0].shape, grids[1].shape, strict=True)]
    same_contrast = fixed.hounsfield and moving.hounsfield
    pairs = list(zip((fixed, moving), grids, strict=True))
    weights = [_weight(scan, grid) for scan, grid in pairs]
    bodies = [w * scan.body.resampled(grid, fill=0).values for (scan, grid), w in zip(pairs, weights, strict=True)]
    features = [[_detail(*pair, weight, same_contrast) for pair, weight in zip(pairs, weights, strict=True)]]
    if fixed.maps is not None and moving.maps is not None:
        features.append([_organs(fixed.maps, grids[0]), _organs(moving.maps, grids[1])])

    def search(flips: tuple[int, ...]) -> tuple[float, np.ndarray]:
        """The best score and transform, with these axes of the moving scan reversed."""

        def correlate(a: Tensor, b: Tensor) -> Tensor:
            """For every shift, the sum over voxels and channels of a times the shifted b."""
            spectrum = torch.fft.rfftn(a, size, (1, 2, 3)).conj() * torch.fft.rfftn(b.flip(flips), size, (1, 2, 3))
            return torch.fft.irfftn(spectrum.sum(0), size)

        def correlation(a: Tensor, b: Tensor) -> Tensor:
            energies = [weight * values.square().sum(0) for weight, values in zip(weights, (a, b), strict=True)]
            # The floor keeps a shift at which both are blank from scoring by rounding.
            floor = 0.01 * torch.minimum(energies[0].sum(), energies[1].sum()) + 1e-6
            norm = (correlate(energies[0], weights[1]) + floor) * (correlate(weights[0], energies[1]) + floor)
            return correlate(weights[0] * a, weights[1] * b) / norm.sqrt()

        overlap = correlate(*bodies)
        overlap = overlap.clamp(min=0) / overlap.max()
        score = torch.stack([correlation(*pair) for pair in features]).mean(0)
        score = (score * overlap**0.25).masked_fill(overlap < _LEAST_OVERLAP, -torch.inf)
        peak = np.array(np.unravel_index(int(score.argmax()), size))
        flipped = np.isin([1, 2, 3], flips)
        turned = grids[1].reindexed(grids[1].shape, flipped * (np.array(grids[1].shape) - 1), 1 - 2 * flipped)
        shifted = turned.reindexed(turned.shape, np.where(peak < turned.shape, peak, peak - size))
        return score.max().item(), shifted.affine @ np.linalg.inv(grids[0].affine)

    score, transform = search(())
    if score < _SURE_SCORE:
        turned_score, turned = max(map(search, _HALF_TURNS), key=lambda found: found[0])
        if 1 - turned_score < _TURN_GAIN * (1 - score):
            return turned
    return transform


def _box(grid: Grid, direction: np.ndarray, spacing_mm: float) -> Grid:
    """A grid with the given axes that covers `grid`."""
    shape = np.ceil(np.abs(direction.T @ grid.direction) @ grid.extent_mm / spacing_mm - 0.01).astype(int)
    return Grid.regular(shape, spacing_mm, grid.centre_mm - direction @ ((shape - 1) / 2 * spacing_mm), direction)


def _weight(scan: Scan, grid: Grid) -> Tensor:
    small = scan.image.grid.coarsened(grid.spacing_mm[0])
    return resample(scan.weight(small)[None], small, grid, fill=0)


def _detail(scan: Scan, grid: Grid, weight: Tensor, signed: bool) -> Tensor:
    values = scan.image.coarsened(grid.spacing_mm[0]).resampled(grid).values[None] / 1000

    def detail(volume: Tensor) -> Tensor:
        return volume - blur(volume * weight, 2.0) / blur(weight, 2.0).clamp(min=1e-3)

    # Across modalities only the edges' places agree, not their signs.
    return detail(values) if signed else detail(central_differences(values[0]).square().sum(0).sqrt())


def _organs(maps: Maps, grid: Grid) -> Tensor:
    return blur(maps.resampled(grid)[:-2], 0.8)
