"""The U-Net of the discontinuity-preserving paper."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1) -> nn.Module:
    """A padded convolution and a LeakyReLU of slope 0.2."""
    layer = nn.Conv3d(inputs, outputs, size, stride, size // 2 * dilation, dilation)
    nn.init.kaiming_normal_(layer.weight, 0.2)
    return nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True))


class FieldUNet(nn.Module):
    """(B, 2, X, Y, Z) of any size -> (B, 3, X, Y, Z) in voxels.

    The encoder is stride-2 convolutions. The decoder starts on the encoder's last output, and each later layer
    upsamples and joins the encoder's output of that size, or at last the input. The paper's text gives no
    decoder widths, so each layer is as wide as the encoder at its size, and the last as wide as the one before.
    """

    def __init__(self, widths: Sequence[int] = (16, 32, 32), in_channels: int = 2) -> None:
        super().__init__()
        skips = [in_channels, *widths]
        decoded = [*reversed(widths), widths[0]]
        joined = [widths[-1], *(a + b for a, b in zip(decoded[:-1], reversed(skips[:-1]), strict=True))]
        self.encoder = nn.ModuleList(convolution(a, b, stride=2) for a, b in pairwise(skips))
        self.decoder = nn.ModuleList(convolution(a, b) for a, b in zip(joined, decoded, strict=True))
        self.field = nn.Conv3d(widths[0], 3, 3, padding=1)
        nn.init.normal_(self.field.weight, std=1e-5)
        nn.init.zeros_(self.field.bias)  # type: ignore[arg-type]

    def forward(self, image: Tensor) -> Tensor:
        skips = [image.contiguous(memory_format=torch.channels_last_3d)]
        for layer in self.encoder:
            skips.append(layer(skips[-1]))
        features = skips.pop()
        for index, layer in enumerate(self.decoder):
            if index > 0:
                skip = skips.pop()
                features = torch.cat(
                    [functional.interpolate(features, skip.shape[2:]).to(features), skip.to(features)], dim=1
                )
            features = layer(features)
        return self.field(features).to(image.dtype).contiguous()
