"""The organ head: finds the organs that the whole-body blocks align."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, size, stride, padding=(size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs, momentum=0.02), nn.ReLU(inplace=True))


def _blocks_to_voxels(features: Tensor) -> Tensor:
    """(B, 8 C, X, Y, Z) -> (B, C, 2 X, 2 Y, 2 Z)."""
    b, c, x, y, z = features.shape
    return (
        features.reshape(b, c // 8, 2, 2, 2, x, y, z)
        .permute(0, 1, 5, 2, 6, 3, 7, 4)
        .reshape(b, c // 8, 2 * x, 2 * y, 2 * z)
    )


class OrganHead(nn.Module):
    """A U-Net from (B, 3, X, Y, Z) axial slices to logits of the background and each organ.

    The input channels are thousands of HU, and each voxel's posterior and left position in body radii. It works on
    blocks of 2x2x2 voxels and predicts all eight at once, which costs an eighth of working on voxels.
    """

    def __init__(self, organs: Sequence[str], widths: Sequence[int] = (32, 48, 80, 112)) -> None:
        super().__init__()
        self.organs, self.multiple = tuple(organs), 2 ** len(widths)
        self.stem = nn.Sequential(_layer(4, widths[0], 4, 2), _layer(widths[0], widths[0]))
        self.down = nn.ModuleList(nn.Sequential(_layer(a, b, 3, 2), _layer(b, b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(_layer(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(nn.Sequential(_layer(a, a), _layer(a, a)) for a in widths[:-1])
        self.logits = nn.Conv3d(widths[0], 8 * (len(organs) + 1), 1)
        with torch.no_grad():  # Start from what is true of most voxels, and smooth within each block.
            self.logits.weight.copy_(self.logits.weight[::8].repeat_interleave(8, dim=0))
            self.logits.bias.zero_()[:8] = 3  # type: ignore[union-attr]

    def folded(self) -> "OrganHead":
        """A copy for inference with each batch norm inside its convolution, which halves the volumes that it makes."""
        copy = deepcopy(self).eval()
        for layer in list(copy.modules()):
            if isinstance(layer, nn.Sequential) and isinstance(layer[1], nn.BatchNorm3d):
                layer[0], layer[1] = fuse_conv_bn_eval(cast(nn.Conv3d, layer[0]), layer[1]), nn.Identity()
        return copy

    def forward(self, image: Tensor) -> Tensor:
        x, y, z = image.shape[2:]
        soft_tissue = ((image[:, :1] - 0.04) * 8).clamp(-2, 2)
        padding = [0, -z % self.multiple, 0, -y % self.multiple, 0, -x % self.multiple]
        inputs = functional.pad(torch.cat([soft_tissue, image], dim=1), padding, mode="replicate")
        features = self.stem(inputs.contiguous(memory_format=torch.channels_last_3d))
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        while len(skips) > 0:
            skip = skips.pop()
            # TorchScript can neither reverse nor index a list of modules.
            for level, (narrow, up) in enumerate(zip(self.narrow, self.up)):  # noqa: B905
                if level == len(skips):
                    features = skip + up(skip + functional.interpolate(narrow(features), scale_factor=2.0).to(skip))
        return _blocks_to_voxels(self.logits(features))[:, :, :x, :y, :z].to(image.dtype)
