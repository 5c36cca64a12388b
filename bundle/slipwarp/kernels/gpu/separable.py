"""A banded matrix along one axis at a time. A matrix product may round to TensorFloat-32, which squared HU outgrow."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from slipwarp.kernels.gpu import LAUNCHING
from slipwarp.kernels.operators import Pullback

_BLOCK = 512
_BANDS = WeakIdKeyDictionary()


def fast(volume: Tensor, *matrices: Tensor) -> tuple[Tensor, Pullback]:
    return _apply(volume, matrices, False), lambda upstream, _: [_apply(upstream, matrices, True)]


def _apply(volume: Tensor, matrices: Sequence[Tensor], transposed: bool) -> Tensor:
    views = [matrix.T if transposed else matrix for matrix in matrices]
    with LAUNCHING, torch.cuda.device_of(volume):
        # Shrinking first and growing last keeps the volumes in between small.
        for axis in sorted(range(3), key=lambda axis: views[axis].shape[0] / views[axis].shape[1]):
            view, shape = views[axis], list(volume.shape)
            shape[axis - 3] = len(view)
            out, inner = volume.new_empty(shape), math.prod(shape[len(shape) - 2 + axis :])
            band, count = _bands(matrices[axis], transposed), out.numel()
            wide = max(count, volume.numel()) >= 2**31 - _BLOCK
            _mix[(-(-count // _BLOCK),)](
                volume, view, band, out, count, inner, *view.shape, *view.stride(), wide, _BLOCK
            )
            volume = out
    return volume


def _bands(matrix: Tensor, transposed: bool) -> Tensor:
    """For each row, the range of columns that holds its non-zero entries."""
    known = _BANDS.setdefault(matrix, {})
    if transposed not in known:
        view = matrix.T if transposed else matrix
        band = torch.empty(len(view), 2, dtype=torch.int32, device=matrix.device)
        _find_band[(len(view),)](view, band, view.shape[1], *view.stride(), _BLOCK)
        known[transposed] = band
    return known[transposed]


# Sizes are not specialised on, or each new scan would compile the kernels again.
@triton.jit(do_not_specialize=["columns", "row_step", "column_step"])
def _find_band(matrix, band, columns, row_step, column_step, block: tl.constexpr):
    row, start, stop = tl.program_id(0), columns, 0
    for first in range(0, columns, block):
        column = first + tl.arange(0, block)
        used = tl.load(matrix + row * row_step + column * column_step, column < columns, 0.0) != 0
        start = tl.minimum(start, tl.min(tl.where(used, column, columns)))
        stop = tl.maximum(stop, tl.max(tl.where(used, column + 1, 0)))
    tl.store(band + 2 * row, start)
    tl.store(band + 2 * row + 1, stop)


@triton.jit(do_not_specialize=["count", "inner", "rows", "columns", "row_step", "column_step"])
def _mix(
    volume,
    matrix,
    band,
    out,
    count,
    inner,
    rows,
    columns,
    row_step,
    column_step,
    wide: tl.constexpr,
    block: tl.constexpr,
):
    program = tl.program_id(0)
    if wide:
        program = program.to(tl.int64)
    index = program * block + tl.arange(0, block)
    live, line = index < count, index // inner
    row = line % rows
    start, stop = tl.load(band + 2 * row, live, 0), tl.load(band + 2 * row + 1, live, 0)
    source = volume + (line // rows * columns + start) * inner + index % inner
    weight = matrix + row * row_step + start * column_step
    total = tl.zeros([block], tl.float32)
    for tap in range(tl.max(stop - start)):
        used = start + tap < stop
        total += tl.load(weight + tap * column_step, used, 0.0) * tl.load(source + tap * inner, used, 0.0)
    tl.store(out + index, total, live)
