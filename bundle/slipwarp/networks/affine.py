"""The affine block of the field-decomposition paper."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from slipwarp.geometry.grid import linear_in_index
from slipwarp.kernels import precise
from slipwarp.networks.unet import convolution


class AffineEncoder(nn.Module):
    """An encoder with 12 outputs: (B, 2, X, Y, Z) -> the affine transform's field, (B, 3, X, Y, Z) in voxels."""

    def __init__(self, widths: Sequence[int] = (16, 32, 32), in_channels: int = 2) -> None:
        super().__init__()
        self._cells, self._gain = 3, 0.02
        self.encoder = nn.Sequential(*(convolution(a, b, stride=2) for a, b in pairwise([in_channels, *widths])))
        self.outputs = nn.Linear(widths[-1] * self._cells**3, 12, bias=False)
        nn.init.zeros_(self.outputs.weight)

    def forward(self, image: Tensor) -> Tensor:
        # Each order of the two scans is encoded, and the difference taken, so that equal scans do not move.
        both = torch.cat([image, image.flip(1)]).contiguous(memory_format=torch.channels_last_3d)
        forth, back = functional.adaptive_avg_pool3d(precise(self.encoder(both)), self._cells).flatten(1).chunk(2)
        # The change of the matrix, in coordinates that run from -1 to 1 across the image.
        change = self._gain * precise(self.outputs(forth - back)).view(-1, 3, 4)
        half = (torch.tensor(image.shape[2:]).to(change) - 1).clamp(min=1) / 2
        shift = change[:, :, 3:] - change[:, :, :3].sum(2, keepdim=True)
        matrices = half[:, None] * torch.cat([change[:, :, :3] / half, shift], dim=2)
        return torch.stack([linear_in_index(matrix, image.shape[2:]) for matrix in matrices.unbind()])
