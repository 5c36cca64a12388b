"""Sampling and its gradients in one pass each, with no grid of positions in memory."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from slipwarp.kernels.gpu import LAUNCHING
from slipwarp.kernels.operators import Pullback

_BLOCK = 256
_VALUES, _TO_IMAGE, _TO_DDF = (tl.constexpr(job) for job in range(3))


def fast(
    image: Tensor, ddf: Tensor | None, matrix: Tensor, shape: list[int], fill: float | None, nearest: bool
) -> tuple[Tensor, Pullback]:
    def launch(job: tl.constexpr, upstream: Tensor, out: Tensor) -> Tensor:
        sizes = image.shape[1], *image.shape[2:], *shape
        options = float(fill or 0), int(ddf is not None), int(fill is not None), int(nearest)
        with LAUNCHING, torch.cuda.device_of(image):
            _sample[(-(-math.prod(shape) // _BLOCK), len(image))](
                image, image if ddf is None else ddf, matrix, upstream, out, *sizes, *options, job.value, _BLOCK
            )
        return out

    def pullback(upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [
            launch(_TO_IMAGE, upstream, torch.zeros_like(image)) if wanted[0] else None,
            launch(_TO_DDF, upstream, image.new_empty(len(image), 3, *shape)) if wanted[1] else None,
        ]

    return launch(_VALUES, image, image.new_empty(*image.shape[:2], *shape)), pullback


@triton.jit
def _locate(row, size, i, j, k, u, v, w, nearest):
    """Along one axis: the cell's two corners, the place between them, "in view", and "free to move"."""
    p = tl.load(row) * i + tl.load(row + 1) * j + tl.load(row + 3) + tl.load(row + 2) * k
    p += tl.load(row + 4) * u + tl.load(row + 5) * v + tl.load(row + 6) * w
    last = size.to(tl.float32) - 1
    in_view, free = (p >= -0.5) & (p < last + 0.5), (p > 0) & (p < last) & (nearest == 0)
    p = tl.where(nearest != 0, tl.floor(p + 0.5), p)
    # Written so that a NaN position reads a valid voxel and yields NaN.
    p = tl.where(p < 0, 0.0, tl.where(p > last, last, p))
    last_cell = tl.maximum(last - 1, 0.0)
    corner = tl.floor(tl.where(p < last_cell, p, last_cell))
    low = corner.to(tl.int64)
    return low, tl.minimum(low + 1, size - 1), p - corner, in_view, free.to(tl.float32)


@triton.jit
def _along_z(line, z0, z1, z, live):
    low = tl.load(line + z0, live, 0.0)
    rise = tl.load(line + z1, live, 0.0) - low
    return low + z * rise, rise


@triton.jit
def _spread_along_z(line, z0, z1, z, weight, live):
    tl.atomic_add(line + z0, weight * (1 - z), live, sem="relaxed")
    tl.atomic_add(line + z1, weight * z, live, sem="relaxed")


@triton.jit(do_not_specialize=["channels", "sx", "sy", "sz", "nx", "ny", "nz", "displaced", "bounded", "nearest"])
def _sample(
    image, ddf, matrix, upstream, out, channels, sx, sy, sz, nx, ny, nz, fill, displaced, bounded, nearest,
    job: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    index, batch = tl.program_id(0) * block + tl.arange(0, block), tl.program_id(1).to(tl.int64)
    count = nx.to(tl.int64) * ny * nz
    live, vector = index < count, 3 * batch * count + index
    i, j, k = index // nz // ny, index // nz % ny, index % nz
    moves = live & (displaced != 0)
    u, v = tl.load(ddf + vector, moves, 0.0), tl.load(ddf + vector + count, moves, 0.0)
    w = tl.load(ddf + vector + 2 * count, moves, 0.0)
    x0, x1, x, x_seen, x_free = _locate(matrix, sx, i, j, k, u, v, w, nearest)
    y0, y1, y, y_seen, y_free = _locate(matrix + 7, sy, i, j, k, u, v, w, nearest)
    z0, z1, z, z_seen, z_free = _locate(matrix + 14, sz, i, j, k, u, v, w, nearest)
    seen = live & ((x_seen & y_seen & z_seen) | (bounded == 0))
    slope_x, slope_y, slope_z = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    for channel in range(channels):
        volume = batch * channels + channel
        near, far, voxel = (volume * sx + x0) * sy, (volume * sx + x1) * sy, volume * count + index
        if job == _TO_IMAGE:
            weight = tl.load(upstream + voxel, seen, 0.0)
            _spread_along_z(out + (near + y0) * sz, z0, z1, z, weight * (1 - x) * (1 - y), seen)
            _spread_along_z(out + (near + y1) * sz, z0, z1, z, weight * (1 - x) * y, seen)
            _spread_along_z(out + (far + y0) * sz, z0, z1, z, weight * x * (1 - y), seen)
            _spread_along_z(out + (far + y1) * sz, z0, z1, z, weight * x * y, seen)
        else:
            e0, d0 = _along_z(image + (near + y0) * sz, z0, z1, z, seen)
            e1, d1 = _along_z(image + (near + y1) * sz, z0, z1, z, seen)
            e2, d2 = _along_z(image + (far + y0) * sz, z0, z1, z, seen)
            e3, d3 = _along_z(image + (far + y1) * sz, z0, z1, z, seen)
            front, back = e0 + y * (e1 - e0), e2 + y * (e3 - e2)
            if job == _VALUES:
                tl.store(out + voxel, tl.where(seen, front + x * (back - front), fill), live)
            else:
                weight = tl.load(upstream + voxel, seen, 0.0)
                slope_x += weight * x_free * (back - front)
                slope_y += weight * y_free * ((1 - x) * (e1 - e0) + x * (e3 - e2))
                slope_z += weight * z_free * ((1 - x) * (d0 + y * (d1 - d0)) + x * (d2 + y * (d3 - d2)))
    if job == _TO_DDF:
        for axis in tl.static_range(3):
            column = matrix + 4 + axis
            slope = tl.load(column) * slope_x + tl.load(column + 7) * slope_y + tl.load(column + 14) * slope_z
            tl.store(out + vector + axis * count, slope, live)
