"""Squared correlation in windows that see zeros beyond the border, as MONAI defines it."""

import numpy as np
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define
from slipwarp.kernels.separable import separable, window_matrix

Array = np.ndarray
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)
_ROUNDING = np.float32(2e-6)  # Float32 cannot tell a variance under this share of the mean square from none.


def squared_correlation(a: Tensor, b: Tensor, taps: list[list[float]], above: float, below: float) -> Tensor:
    """(cov^2 + above) / (max(var a, below) max(var b, below)) around each voxel of two (N, X, Y, Z) tensors.

    `taps` is each axis's window, which is symmetric and of odd length.
    """
    if a.shape != b.shape:
        raise ValueError(f"Shapes differ: {tuple(a.shape)} and {tuple(b.shape)}.")
    return _squared_correlation(a, b, *taps, above, below)


def squared_correlation_definition(
    a: Tensor, b: Tensor, tx: list[float], ty: list[float], tz: list[float], above: float, below: float
) -> Tensor:
    windows = [window_matrix(size, tuple(taps)) for size, taps in zip(a.shape[1:], (tx, ty, tz), strict=True)]
    mean_a, mean_b, aa, bb, ab = (separable(part, windows) for part in (a, b, a * a, b * b, a * b))
    var_a, var_b = aa - mean_a**2, bb - mean_b**2
    varies_a, varies_b = var_a > float(_ROUNDING) * aa, var_b > float(_ROUNDING) * bb
    covariance = (ab - mean_a * mean_b) * (varies_a & varies_b)
    return (covariance**2 + above) / ((var_a * varies_a).clamp(min=below) * (var_b * varies_b).clamp(min=below))


def _squared_correlation_fast(
    a: Tensor, b: Tensor, tx: list[float], ty: list[float], tz: list[float], above: float, below: float
) -> tuple[Tensor, Pullback]:
    taps = [(np.array(window) / sum(window)).astype(np.float32) for window in (tx, ty, tz)]
    planes, row = (*a.shape[:2], a.shape[2] * a.shape[3]), a.shape[3]
    a, b, shape = a.view(planes), b.view(planes), a.shape

    def correlate(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        out, terms = empty(*shape), empty(len(a), 3, *planes[1:])
        _correlate(first, second, *taps, row, np.float32(above), np.float32(below), out.view(planes), terms)
        return out, terms

    def gradient(first: Tensor, second: Tensor, terms: Tensor, upstream: Tensor) -> Tensor:
        out = empty(*shape)
        _spread(first, second, *taps, row, terms, upstream.view(planes), out.view(planes))
        return out

    output, terms_of_a = correlate(a, b)
    return output, lambda upstream, wanted: [
        gradient(a, b, terms_of_a, upstream) if wanted[0] else None,
        gradient(b, a, correlate(b, a)[1], upstream) if wanted[1] else None,
    ]


_squared_correlation = define(
    "squared_correlation(Tensor a, Tensor b, float[] tx, float[] ty, float[] tz, float above, float below) -> Tensor",
    squared_correlation_definition,
    _squared_correlation_fast,
)

# A plane is cut into strips that stay in the cache. Each is handled flat, three taps at a pass, so
# that every loop is long and vectorises.


@compiled
def _three(taps: Array, first: int, start: int, count: int) -> tuple[tuple[int, int, int], tuple[float, float, float]]:
    """The places from `start + first` on, and their taps. A place beyond `count` or the window gets a tap of 0."""
    low, high = max(0, -start), min(len(taps), count - start) - 1
    t, u, v = min(max(first, low), high), min(max(first + 1, low), high), min(max(first + 2, low), high)
    weights = (
        taps[t] * np.float32(t == first),
        taps[u] * np.float32(u == first + 1),
        taps[v] * np.float32(v == first + 2),
    )
    return (start + t, start + u, start + v), weights


@compiled
def _filter(source: Array, step: int, taps: Array, out: Array) -> None:
    """out[k] = the sum of taps[t] source[k + t step]."""
    for first in range(0, len(taps), 3):
        (t, u, v), (p, q, r) = _three(taps, first, 0, len(taps))
        x, y, z = source[t * step :], source[u * step :], source[v * step :]
        for k in range(len(out)):
            out[k] = (out[k] if first else _ZERO) + p * x[k] + q * y[k] + r * z[k]


@compiled
def _filter_strip(strips: Array, ty: Array, tz: Array, row: int) -> Array:
    """Each channel along y, for which it has spare rows at both ends, and along z. The result overwrites it."""
    size, reach = strips.shape[1] - (len(ty) - 1) * row, len(tz) // 2
    padded = np.zeros(size + 2 * reach, np.float32)
    across = padded[reach : reach + size]
    for c in range(len(strips)):
        out = strips[c, :size]
        _filter(strips[c], row, ty, across)
        _filter(padded, 1, tz, out)
        for edge in range(min(reach, row)):  # There the flat pass has read into the next row.
            for k in (edge, row - 1 - edge):
                ends, earlier = out[k::row], max(0, k - reach)
                ends[:] = 0
                for other in range(earlier, min(row, k + reach + 1)):
                    tap, column = tz[other - k + reach], across[other::row]
                    for j in range(len(ends)):
                        ends[j] += tap * column[j]
    return strips


@compiled
def _strip_size(row: int, ty: Array) -> int:
    return row * max(2048 // row, 4 * len(ty))


@compiled
def _new_strips(channels: int, plane: int, start: int, stop: int, spare: int) -> tuple[Array, int, int, int]:
    """Room for a strip and its spare rows; which part of the plane they cover, and where in the strip that starts."""
    strips = np.empty((channels, stop - start + 2 * spare), np.float32)
    low, high = max(0, start - spare), min(plane, stop + spare)
    at = low - start + spare
    strips[:, :at] = 0
    strips[:, at + high - low :] = 0
    return strips, low, high, at


@compiled
def _products_along_x(a: Array, b: Array, tx: Array, i: int, low: int, high: int, out: Array) -> None:
    for first in range(0, len(tx), 3):
        (t, u, v), (p, q, r) = _three(tx, first, i - len(tx) // 2, len(a))
        a0, a1, a2, b0, b1, b2 = a[t, low:], a[u, low:], a[v, low:], b[t, low:], b[u, low:], b[v, low:]
        for k in range(high - low):
            out[k] = (out[k] if first else _ZERO) + p * a0[k] * b0[k] + q * a1[k] * b1[k] + r * a2[k] * b2[k]


@compiled
def _powers_along_x(a: Array, tx: Array, i: int, low: int, high: int, plain: Array, squared: Array) -> None:
    for first in range(0, len(tx), 3):
        (t, u, v), (p, q, r) = _three(tx, first, i - len(tx) // 2, len(a))
        a0, a1, a2 = a[t, low:], a[u, low:], a[v, low:]
        for k in range(high - low):
            x, y, z = a0[k], a1[k], a2[k]
            plain[k] = (plain[k] if first else _ZERO) + p * x + q * y + r * z
            squared[k] = (squared[k] if first else _ZERO) + p * x * x + q * y * y + r * z * z


@compiled
def _score(sums: Array, above: float, below: float, out: Array, of_a: Array, of_b: Array, of_one: Array) -> None:
    """A window's slope by a[x] is weight[x] (of_a a[x] + of_b b[x] + of_one)."""
    for k in range(len(out)):
        mean_a, aa, mean_b, bb, ab = sums[0, k], sums[1, k], sums[2, k], sums[3, k], sums[4, k]
        var_a, var_b = aa - mean_a * mean_a, bb - mean_b * mean_b
        varies_a, varies_b = _ONE if var_a > _ROUNDING * aa else _ZERO, _ONE if var_b > _ROUNDING * bb else _ZERO
        var_a, var_b, covariance = var_a * varies_a, var_b * varies_b, (ab - mean_a * mean_b) * varies_a * varies_b
        free = _ONE if var_a > below else _ZERO
        var_a, var_b = var_a if var_a > below else below, var_b if var_b > below else below
        scale = _ONE / (var_a * var_b)
        value = (covariance * covariance + above) * scale
        slope_a, slope_b = -_TWO * free * value * (scale * var_b), _TWO * covariance * scale
        out[k], of_a[k], of_b[k], of_one[k] = value, slope_a, slope_b, -slope_a * mean_a - slope_b * mean_b


@compiled
def _correlate_plane(
    a: Array,
    b: Array,
    tx: Array,
    ty: Array,
    tz: Array,
    row: int,
    above: float,
    below: float,
    i: int,
    out: Array,
    terms: Array,
) -> None:
    for start in range(0, len(out), _strip_size(row, ty)):
        stop = min(len(out), start + _strip_size(row, ty))
        sums, low, high, at = _new_strips(5, len(out), start, stop, len(ty) // 2 * row)
        _powers_along_x(a, tx, i, low, high, sums[0, at:], sums[1, at:])
        _powers_along_x(b, tx, i, low, high, sums[2, at:], sums[3, at:])
        _products_along_x(a, b, tx, i, low, high, sums[4, at:])
        slopes = terms[0, i, start:], terms[1, i, start:], terms[2, i, start:]
        _score(_filter_strip(sums, ty, tz, row), above, below, out[start:stop], *slopes)


@compiled
def _combine(sums: Array, a: Array, b: Array, out: Array) -> None:
    for k in range(len(out)):
        out[k] = sums[0, k] * a[k] + sums[1, k] * b[k] + sums[2, k]


@compiled
def _spread_plane(
    a: Array, b: Array, tx: Array, ty: Array, tz: Array, row: int, terms: Array, upstream: Array, i: int, out: Array
) -> None:
    for start in range(0, len(out), _strip_size(row, ty)):
        stop = min(len(out), start + _strip_size(row, ty))
        sums, low, high, at = _new_strips(3, len(out), start, stop, len(ty) // 2 * row)
        for c in range(3):
            _products_along_x(terms[c], upstream, tx, i, low, high, sums[c, at:])
        _combine(_filter_strip(sums, ty, tz, row), a[start:], b[start:], out[start:stop])


@kernel
def _correlate(
    part: Part,
    a: Array,
    b: Array,
    tx: Array,
    ty: Array,
    tz: Array,
    row: int,
    above: float,
    below: float,
    out: Array,
    terms: Array,
) -> None:
    for task in tasks(part, len(a) * a.shape[1]):
        n, i = divmod(task, a.shape[1])
        _correlate_plane(a[n], b[n], tx, ty, tz, row, above, below, i, out[n, i], terms[n])


@kernel
def _spread(
    part: Part, a: Array, b: Array, tx: Array, ty: Array, tz: Array, row: int, terms: Array, upstream: Array, out: Array
) -> None:
    for task in tasks(part, len(a) * a.shape[1]):
        n, i = divmod(task, a.shape[1])
        _spread_plane(a[n, i], b[n, i], tx, ty, tz, row, terms[n], upstream[n], i, out[n, i])
