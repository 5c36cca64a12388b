"""Overlap and surface distances of every structure in two label maps."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from slipwarp.geometry import Image


def compare_labels(a: Image, b: Image, distances: bool = True) -> dict[int, dict[str, float]]:
    """For each positive value of `a`, on one grid with `b`: `dice` in percent, and `hd95_mm` and `msd_mm`.

    As in MONAI, distances run between the centres of surface voxels, `hd95_mm` is the larger of the two directions'
    95th percentiles, and `msd_mm` is the mean over both. A structure that `b` lacks has Dice 0 and no distances.
    """
    a, b = a.axial(), b.axial()
    first, second = a.values.cpu().numpy(), b.values.cpu().numpy()
    boxes, figures = ndimage.find_objects(first), {}
    for value, (own, other) in enumerate(zip(boxes, ndimage.find_objects(second, len(boxes)), strict=False), 1):
        if own is None:
            continue
        figures[value] = {"dice": 0.0}
        if other is None:
            continue
        box = tuple(slice(min(p.start, q.start), max(p.stop, q.stop)) for p, q in zip(own, other, strict=True))
        masks = first[box] == value, second[box] == value
        figures[value]["dice"] = 200 * np.count_nonzero(masks[0] & masks[1]) / sum(map(np.count_nonzero, masks))
        if distances:
            p, q = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * a.grid.spacing_mm for mask in masks)
            ways = [KDTree(end, compact_nodes=False).query(start)[0] for start, end in ((p, q), (q, p))]
            figures[value]["hd95_mm"] = float(max(np.percentile(way, 95) for way in ways))
            figures[value]["msd_mm"] = float(np.concatenate(ways).mean())
    return figures
