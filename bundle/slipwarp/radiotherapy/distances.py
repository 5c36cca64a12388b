"""The signed distance to the outline of a slice's closed contours."""

from collections.abc import Sequence

import numpy as np

from slipwarp.kernels.compilation import compiled

_NESTED = 0.9  # The share of a contour that lies within another, for it to be a hole or an island.


def signed_distance(contours: Sequence[np.ndarray], shape: tuple[int, int], reach: float, xor: bool) -> np.ndarray:
    """In pixels, positive inside and cut off at `reach`, from (N, 2) contours that lie well within `shape`.

    A contour within another is a hole, and one within a hole an island. Contours that cross are joined, unless `xor`.
    """
    inside = np.zeros(shape, np.bool_)
    distinct = {contour.tobytes(): contour for contour in contours}
    for contour in sorted(distinct.values(), key=lambda contour: -abs(area(contour))):
        low, high = np.floor(contour.min(0)).astype(int), np.ceil(contour.max(0)).astype(int) + 1
        box, filled = inside[low[0] : high[0], low[1] : high[1]], _fill(contour - low, *(high - low))
        box[filled] = ~box[filled] if xor else box[filled].sum() < _NESTED * filled.sum()
    distance = np.full(shape, reach, np.float32)
    for contour in contours:
        _approach(contour, inside, reach, distance)
    return np.where(inside, np.maximum(distance, 1e-3), -distance)


def area(contour: np.ndarray) -> float:
    x, y = (contour - contour[0]).T
    return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


@compiled
def _fill(contour: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """By the even-odd rule, under which the two sides of a keyhole's channel cancel."""
    flips = np.zeros((rows, columns + 1), np.bool_)
    for n in range(len(contour)):
        ax, ay, bx, by = contour[n - 1, 0], contour[n - 1, 1], contour[n, 0], contour[n, 1]
        if ax > bx:
            ax, ay, bx, by = bx, by, ax, ay
        for row in range(int(np.ceil(ax)), int(np.ceil(bx))):
            flips[row, int(np.ceil(ay + (by - ay) * (row - ax) / (bx - ax)))] ^= True
    for row in range(rows):
        for column in range(1, columns):
            flips[row, column] ^= flips[row, column - 1]
    return flips[:, :columns]


@compiled
def _approach(contour: np.ndarray, inside: np.ndarray, reach: float, distance: np.ndarray) -> None:
    """Lower `distance` to that from the contour, where it really parts inside from outside, as no channel does."""
    rows, columns = inside.shape
    for n in range(len(contour)):
        ax, ay = contour[n - 1, 0], contour[n - 1, 1]
        pieces = int(np.hypot(contour[n, 0] - ax, contour[n, 1] - ay)) + 1  # Each is under a pixel long.
        dx, dy = (contour[n, 0] - ax) / pieces, (contour[n, 1] - ay) / pieces
        for piece in range(pieces):
            x, y = ax + piece * dx, ay + piece * dy
            i, j = int(x + dx / 2 + 0.5), int(y + dy / 2 + 0.5)
            around = inside[i - 1 : i + 2, j - 1 : j + 2]
            if around.all() or not around.any():
                continue
            for row in range(max(i - int(reach) - 1, 0), min(i + int(reach) + 2, rows)):
                for column in range(max(j - int(reach) - 1, 0), min(j + int(reach) + 2, columns)):
                    t = min(max(((row - x) * dx + (column - y) * dy) / (dx * dx + dy * dy + 1e-12), 0.0), 1.0)
                    found = np.sqrt((row - x - t * dx) ** 2 + (column - y - t * dy) ** 2)
                    distance[row, column] = min(distance[row, column], found)
