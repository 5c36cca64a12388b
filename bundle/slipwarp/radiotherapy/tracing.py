"""Closed contours around the positive part of a plane."""

import numpy as np

from slipwarp.radiotherapy.distances import area

_SPECK = 0.25  # Square pixels.


def outlines(depths: np.ndarray) -> list[np.ndarray]:
    """(N, 2) fractional indices, one contour for each piece.

    Holes are joined to their piece by a channel of no width. That is DICOM's keyhole, which every reader fills
    alike, whereas some take a contour within another for a hole and some do not.
    """
    from contourpy import contour_generator

    pieces = []
    for points, offsets in zip(*contour_generator(z=depths.T, fill_type="OuterOffset").filled(0, 1e9), strict=True):
        outer, *holes = (ring[:-1] for ring in np.split(points, offsets[1:-1]))
        if abs(area(outer)) < _SPECK:
            continue
        holes = [hole for hole in holes if abs(area(hole)) >= _SPECK]
        # Leftmost first, each to the nearest point on its left, so that no channel meets a later hole.
        for hole in sorted(holes, key=lambda hole: hole[:, 0].min()):
            start = hole[:, 0].argmin()
            away = np.linalg.norm(outer - hole[start], axis=1)
            door = np.where(outer[:, 0] <= hole[start, 0], away, np.inf).argmin()
            outer = np.concatenate([outer[: door + 1], hole[start:], hole[: start + 1], outer[door:]])
        pieces.append(outer)
    return pieces
