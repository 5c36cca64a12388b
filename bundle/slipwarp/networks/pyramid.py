"""The default network: local correlation between the scans, and learned coarse-to-fine updates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slipwarp.kernels import blur, expand, lattice_shape, precise, sample, separable, window_matrix
from slipwarp.networks.matching import Evidence, least_squares_step, normalised

_POOL = (1.0, 2.0, 1.0)
_SIGMAS = (1.0, 2.5)


def halved(volume: Tensor) -> Tensor:
    """Pooled onto every second voxel, as `expand` lays out its nodes."""
    matrices = []
    for size in volume.shape[-3:]:
        weights = window_matrix(size + 1 - size % 2, _POOL, 2)[:, :size]
        matrices.append(weights / weights.sum(1, keepdim=True))
    return separable(volume, matrices)


def doubled(nodes: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse layout of `halved`, by linear interpolation."""
    return separable(nodes, [2 * window_matrix(n + 1 - n % 2, _POOL, 2)[:, :n].T for n in shape])


def _convolution(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Module:
    layer = nn.Conv3d(inputs, outputs, size, padding=size // 2 * dilation, dilation=dilation)
    nn.init.kaiming_normal_(layer.weight, 0.2)
    return nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True))


class _Update(nn.Module):
    """Weighs the evidence, solves for least-squares steps at two scales, and mixes and corrects them."""

    def __init__(self, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.read = nn.Sequential(_convolution(24, width, 1), _convolution(width, width))
        self.trust = nn.Conv3d(width, 2, 1)
        self.join = _convolution(width + 6 * len(_SIGMAS), width, 1)
        self.context = nn.ModuleList(_convolution(width, width, dilation=dilation) for dilation in dilations)
        self.write = nn.Conv3d(width, 2 * (3 + len(_SIGMAS) + 1), 1)
        for layer in (self.trust, self.write):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, sides: Tensor, evidence: Evidence, context: Tensor) -> Tensor:
        """(B, 2, 3, x, y, z) in control cells -> the same. The context's first channel is the share of lung."""
        lung = context[:, :1]
        share = torch.stack([1 - lung, lung], dim=1)
        detail = sides - blur(sides * (share + 0.05), 1.5) / blur(share + 0.05, 1.5)
        jump = (sides[:, 1] - sides[:, 0]) * (4 * lung * (1 - lung))
        inputs = torch.cat([evidence.features(), context, 4 * detail.flatten(1, 2), jump], dim=1)
        hidden = self.read(inputs.contiguous(memory_format=torch.channels_last_3d))
        trust = share * 2 * torch.sigmoid(precise(self.trust(hidden)).contiguous())[:, :, None]
        steps = [least_squares_step(evidence, trust, detail, sigma) for sigma in _SIGMAS]
        joined = torch.cat([hidden, *((4 * step).flatten(1, 2).to(hidden) for step in steps)], dim=1)
        hidden = self.join(joined.contiguous(memory_format=torch.channels_last_3d))
        for layer in self.context:
            hidden = hidden + layer(hidden)
        output = precise(self.write(hidden)).contiguous().unflatten(1, (2, -1))
        change = 0.1 * output[:, :, :3] + 0.3 * output[:, :, 3:4] * detail
        for index, step in enumerate(steps, start=4):
            change = change + (1 / len(steps) + 0.3 * output[:, :, index : index + 1]) * step
        return sides + change


class PyramidNetwork(nn.Module):
    """Predicts one field inside the lungs and one outside, on a pyramid whose voxels halve at each level.

    At each level it warps the moving scan, measures how the two scans' local patterns correlate and which
    way that improves, and lets a small CNN turn this into an update. It learns how to match, not what lungs
    look like, which a few patients are enough for.

    Args:
        widths: each level's channels, coarsest first. The last level is at the input's resolution.
        repeats: how often each level's update is applied.
    """

    def __init__(self, widths: Sequence[int] = (32, 32, 32, 16), repeats: Sequence[int] = (2, 3, 3, 2)) -> None:
        super().__init__()
        self.repeats = tuple(repeats)
        self.updates = nn.ModuleList(_Update(width, (1, 2)) for width, _ in zip(widths, repeats, strict=True))

    def forward(self, image: Tensor, masks: Tensor | None = None) -> Tensor:
        """(B, 2, X, Y, Z) from `network_input`, in axial slices -> (B, 3, X, Y, Z) in voxels.

        Args:
            masks: (B, 2, X, Y, Z): the fixed lungs, and where both scans are known. By default the lungs are
                whatever is dark, and everything is known.
        """
        masks = self._masks(image, masks)
        return self.joined(self.sides(image, masks)[-1], masks[:, :1])

    def sides(self, image: Tensor, masks: Tensor | None = None) -> list[Tensor]:
        """Every update's result: (B, 2, 3, x, y, z) in control cells, on every second voxel of its level."""
        pyramid = [torch.cat([precise(image), self._masks(image, masks)], dim=1)]
        for _ in self.updates:
            pyramid.append(halved(pyramid[-1]))
        sides = pyramid[0].new_zeros(len(image), 2, 3, *pyramid[-1].shape[2:])
        results: list[Tensor] = []
        for update, repeats in zip(self.updates, self.repeats, strict=True):
            pooled = pyramid.pop()
            level = pyramid[-1]
            if results:
                sides = 2 * doubled(sides, pooled.shape[2:])
            moving, fixed = normalised(level[:, :2]).split(1, dim=1)
            context = pooled[:, [2, 3, 1]]
            for _ in range(repeats):
                # Each update is trained on its own result, so no gradient passes through the warp.
                sides = sides.detach()
                warped = sample(moving, self.joined(sides, level[:, 2:3]))
                sides = update(sides, Evidence.between(warped, fixed, level[:, 3:], halved), context)
                results.append(sides)
        return results

    def stages(self, image: Tensor, masks: Tensor) -> list[Tensor]:
        """Every update's dense field, in voxels of its own level, for training."""
        lungs, fields = masks[:, :1], []
        for sides in reversed(self.sides(image, masks)):
            while lattice_shape(lungs.shape[2:], 2) != sides.shape[3:]:
                lungs = halved(lungs)
            fields.append(self.joined(sides, lungs))
        return fields[::-1]

    @staticmethod
    def joined(sides: Tensor, lungs: Tensor) -> Tensor:
        """One dense field in voxels, in which each voxel of (B, 1, X, Y, Z) takes its own side."""
        fields = [expand(2 * nodes, mask[0] > 0.5, 2) for nodes, mask in zip(sides, lungs, strict=True)]
        return fields[0][None] if len(fields) == 1 else torch.stack(fields)

    @staticmethod
    def _masks(image: Tensor, masks: Tensor | None) -> Tensor:
        if masks is not None:
            return precise(masks)
        dark = precise(blur(image[:, 1:] < -0.5, 1.0) > 0.5)
        return torch.cat([dark, torch.ones_like(dark)], dim=1).to(precise(image))
