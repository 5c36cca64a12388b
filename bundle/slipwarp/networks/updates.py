"""The learned step that the coarse-to-fine networks repeat."""

import torch
from torch import Tensor, nn

from slipwarp.kernels import blur, precise
from slipwarp.networks.matching import Evidence, features, least_squares_step, weighted
from slipwarp.networks.unet import convolution


class Update(nn.Module):
    """Weighs the evidence, solves for least-squares steps at two scales, and mixes and corrects them.

    Untrained, it takes the mean of the plain steps, so training starts from a method that works.

    Args:
        sides: 2 for a field on each side of the pleura, else 1.
        sources: how many kinds of evidence there are.
    """

    def __init__(self, width: int, sides: int, sources: int) -> None:
        super().__init__()
        self._sigmas, self._longest_step = [1.0, 2.5], 1.5  # Control cells.
        self.read = nn.Sequential(convolution(12 * sources + 6 * sides, width, 1), convolution(width, width))
        self.trust = nn.Conv3d(width, sides * sources, 1)
        self.join = convolution(width + 3 * sides * len(self._sigmas), width, 1)
        self.context = nn.ModuleList(convolution(width, width, dilation=dilation) for dilation in (1, 2))
        self.write = nn.Conv3d(width, sides * (4 + len(self._sigmas)), 1)
        for parameter in (*self.trust.parameters(), *self.write.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, sides: Tensor, sources: list[Evidence], context: Tensor) -> Tensor:
        """(B, sides, 3, x, y, z) in control cells -> the same.

        `context` has three channels. With two sides, the first is the second side's share of each cell.
        """
        inner, count = context[:, :1], sides.shape[1]
        share = torch.stack([1 - inner, inner], dim=1) if count == 2 else torch.ones_like(inner[:, None])
        detail = sides - blur(sides * (share + 0.05), 1.5) / blur(share + 0.05, 1.5)
        inputs = [features(source) for source in sources] + [context, (4 * detail.flatten(1, 2)).tanh()]
        if count == 2:
            inputs.append(((sides[:, 1] - sides[:, 0]) * (4 * inner * (1 - inner))).tanh())
        hidden = self.read(_channels_last(inputs))
        trusts = share * 2 * torch.sigmoid(precise(self.trust(hidden)).contiguous()).unflatten(1, (count, -1))
        stiffness, pull = weighted(sources, trusts, detail)
        steps = [least_squares_step(stiffness, pull, sigma) - detail for sigma in self._sigmas]
        hidden = self.join(_channels_last([hidden] + [(4 * step).tanh().flatten(1, 2).to(hidden) for step in steps]))
        for layer in self.context:
            hidden = hidden + layer(hidden)
        # Everything is bounded, or a large field would feed a larger update, without end.
        output = torch.tanh(0.3 * precise(self.write(hidden)).contiguous()).unflatten(1, (count, -1))
        # The free part needs a mismatch to explain, so that equal scans do not move.
        doubt = (8 * blur(torch.stack([source.mismatch for source in sources]).sum(0), 2.5).sqrt()).tanh()[:, None]
        change = 0.4 * doubt * output[:, :, :3] + output[:, :, 3:4] * detail
        for index, step in enumerate(steps, 4):
            change = change + (1 / len(steps) + output[:, :, index : index + 1]) * step
        return sides + change.clamp(-self._longest_step, self._longest_step)


def _channels_last(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.permute(0, 2, 3, 4, 1) for part in parts], dim=4).permute(0, 4, 1, 2, 3)
