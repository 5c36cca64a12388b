"""Finds tumours that lie on the chest wall. Thresholds count them as wall, but they slide with the lung."""

from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slipwarp.anatomy.rays import ANGLES, polar_pixels, reach_of
from slipwarp.geometry import Image

_HALF_CHORDS_MM = (6, 12, 20, 30, 42, 56)
_HALF_CHORDS_IN_ANGLES = (1, 2, 3, 5, 7)
_LEAST_REACH_MM = 30.0
_DEPTHS_MM = (7.0, 65.0)  # Ribs make shallower dents, and the mediastinum deeper ones.
_TUMOUR_HU = (-20.0, 160.0)
_STERNUM_ANGLE = np.radians(32)  # The great vessels make a pit behind it.
_SMALLEST_ML = 2.0
_LEAST_LUNG_AROUND = 0.6


def wall_masses(ct: Image, lungs: Tensor) -> Tensor:
    """Soft tissue in pits of the lungs' outer surface, with lung above, below, to both sides and further in."""
    reach, axis = reach_of(Image(lungs, ct.grid))
    reach[reach < _LEAST_REACH_MM] = np.nan  # These rays meet no lung, or only an airway.
    upright, level = _under_upright_chords(reach, ct.grid.spacing_mm[0]), _under_level_chords(reach)
    wall = np.maximum(upright, level)
    seeds = (np.minimum(upright, level) - reach > _DEPTHS_MM[0]) & (wall - reach < _DEPTHS_MM[1])
    seeds[:, np.abs(ANGLES) > np.pi - _STERNUM_ANGLE] = False
    pits = ndimage.label(ndimage.binary_dilation(seeds, iterations=4, mask=wall - reach > 2))[0]
    radius, angle = polar_pixels(ct.grid, axis)
    edge = ~ndimage.binary_erosion(np.ones(radius.shape))  # A scan of one lung cuts through the mediastinum.
    least_voxels = 1000 * _SMALLEST_ML / ct.grid.spacing_mm.prod()
    hu, air, masses = ct.values.numpy(), lungs.numpy(), np.zeros(lungs.shape, bool)
    for label, (slices, angles) in enumerate(ndimage.find_objects(pits), 1):
        rows, columns = ndimage.find_objects(((angle >= angles.start - 1) & (angle <= angles.stop)).astype(int))[0]
        slices, pixels = slice(max(slices.start - 2, 0), slices.stop + 2), (rows, columns)
        box, floor = (slices, *pixels), np.where(pits[slices] == label, reach[slices] - 6, np.inf)
        depth = wall[slices][:, angle[pixels]] - radius[pixels]
        mass = (radius[pixels] > floor[:, angle[pixels]]) & (depth > -1) & ~air[box]
        if mass.sum() < least_voxels or (mass & edge[pixels]).any():
            continue
        # Bone, fat and the thin sheets that a chord shaves off a concave wall are no part of a tumour.
        core = ndimage.binary_erosion(mass & (hu[box] < _TUMOUR_HU[1])) & (hu[box] > _TUMOUR_HU[0])
        mass &= ndimage.binary_dilation(core, iterations=2)
        near = ndimage.binary_dilation(mass)
        face = ndimage.binary_dilation(near) & ~near & (depth > 6)
        if mass.sum() > least_voxels and air[box][face].mean() > _LEAST_LUNG_AROUND:  # A wedge of the heart is not.
            masses[slices] |= _with_overhang(mass, near, air[slices], pixels)
    return torch.from_numpy(masses)


def _with_overhang(mass: np.ndarray, near: np.ndarray, air: np.ndarray, pixels: tuple[slice, slice]) -> np.ndarray:
    """Adds what the mass and the lung enclose together in a slice. Rays miss it, as they meet lung behind it."""
    own, wide = np.zeros((2, *air.shape), bool)
    own[:, *pixels], wide[:, *pixels] = mass, near
    plane = ndimage.generate_binary_structure(3, 1) * np.array([False, True, False])[:, None, None]
    pockets = ndimage.binary_fill_holes(air | wide, plane) & ~ndimage.binary_fill_holes(air, plane) & ~wide
    pockets = ndimage.binary_dilation(pockets, plane) if pockets.sum() < 2 * mass.sum() else own
    return own | pockets


def _under_upright_chords(reach: np.ndarray, spacing_mm: float) -> np.ndarray:
    """The outermost straight line between lung above and lung below. The wall is convex, so these stay inside it."""
    steps = sorted({max(1, round(length / spacing_mm)) for length in _HALF_CHORDS_MM})
    padded, result = np.pad(reach, [(steps[-1], steps[-1]), (0, 0)], constant_values=np.nan), reach.copy()
    for down, up in product(steps, steps):
        below, above = (padded[steps[-1] + step :][: len(reach)] for step in (-down, up))
        np.fmax(result, (up * below + down * above) / (down + up), out=result)
    return result


def _under_level_chords(reach: np.ndarray) -> np.ndarray:
    result = reach.copy()
    for before, after in product(_HALF_CHORDS_IN_ANGLES, repeat=2):
        first, second = np.roll(reach, before, 1), np.roll(reach, -after, 1)
        a, b = (ANGLES[1] - ANGLES[0]) * np.array([before, after])
        np.fmax(result, first * second * np.sin(a + b) / (first * np.sin(a) + second * np.sin(b)), out=result)
    return result
