"""The default networks: local correlation between the scans, and learned coarse-to-fine updates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slipwarp.kernels import blur, expand, lattice_shape, locally_normalised, precise, sample
from slipwarp.networks.levels import doubled, halved
from slipwarp.networks.matching import evidence_between
from slipwarp.networks.updates import Update


class Pyramid(nn.Module):
    """At each level, warps the moving scan, measures which way it would match better, and updates the field.

    It learns how to match, not what anatomy looks like, which a few patients are enough for.

    Args:
        widths: each level's channels, coarsest first. Voxels halve from level to level, down to the input's.
        repeats: how often each level's update is applied.
    """

    def __init__(self, widths: Sequence[int], repeats: Sequence[int], sides: int, sources: int) -> None:
        super().__init__()
        self.repeats, self.side_count = list(repeats), sides
        self.updates = nn.ModuleList(Update(width, sides, sources) for width, _ in zip(widths, repeats, strict=True))

    def forward(self, image: Tensor, masks: Tensor | None = None) -> Tensor:
        """(B, 2 C, X, Y, Z) axial slices, the moving scan's channels first -> (B, 3, X, Y, Z) in voxels.

        Args:
            masks: (B, 2, X, Y, Z): the fixed lungs, and where both scans are known. By default the lungs are
                whatever is dark, and everything is known.
        """
        masks = _completed(masks, image)
        return _joined(self.sides(image, masks)[-1], masks[:, :1])

    def stages(self, image: Tensor, masks: Tensor) -> list[Tensor]:
        """Every update's dense field, in voxels of its own level, for training."""
        lungs, fields = masks[:, :1], []
        for sides in reversed(self.sides(image, masks)):
            while lattice_shape(lungs.shape[2:], 2) != list(sides.shape[3:]):
                lungs = halved(lungs)
            fields.append(_joined(sides, lungs))
        return fields[::-1]

    def sides(self, image: Tensor, masks: Tensor | None = None) -> list[Tensor]:
        """Every update's result: (B, sides, 3, x, y, z) in control cells, on every second voxel of its level."""
        pyramid = [(precise(image), _completed(masks, image))]
        for _ in self.repeats:
            pyramid.append((halved(pyramid[-1][0]), halved(pyramid[-1][1])))
        x, y, z = pyramid[-1][0].shape[2:]
        sides = pyramid[0][0].new_zeros(len(image), self.side_count, 3, x, y, z)
        results: list[Tensor] = []
        for index, update in enumerate(self.updates):
            pooled, pooled_masks = pyramid.pop()
            level, level_masks = pyramid[-1]
            if len(results) > 0:
                sides = 2 * doubled(sides, pooled.shape[2:])
            moving, fixed = [_features(scan) for scan in level.chunk(2, dim=1)]
            context = torch.cat([pooled_masks, pooled.chunk(2, dim=1)[1][:, :1]], dim=1)
            for _ in range(self.repeats[index]):
                # Each update is trained on its own result, so no gradient passes through the warp.
                sides = sides.detach()
                ddf = _joined(sides, level_masks[:, :1])
                sources = [
                    evidence_between(sample(part, ddf), fixed[i], level_masks[:, 1:]) for i, part in enumerate(moving)
                ]
                sides = update(sides, sources, context)
                results.append(sides)
        return results


class PyramidNetwork(Pyramid):
    """For lungs: takes `network_input`, and predicts one field inside the lungs and one outside."""

    def __init__(self, widths: Sequence[int] = (32, 32, 32, 16), repeats: Sequence[int] = (2, 3, 3, 2)) -> None:
        super().__init__(widths, repeats, sides=2, sources=1)


class OrganPyramid(Pyramid):
    """For a body region: each scan's CT is followed by any number of organ maps. It learns when to trust which."""

    def __init__(self, widths: Sequence[int] = (32, 32, 16), repeats: Sequence[int] = (3, 3, 2)) -> None:
        super().__init__(widths, repeats, sides=1, sources=2)


def _features(scan: Tensor, noise_khu: float = 0.04, map_gain: float = 2.0) -> list[Tensor]:
    ct = locally_normalised(scan[:, :1], 1.3, noise_khu)
    return [ct] if scan.shape[1] == 1 else [ct, map_gain * blur(scan[:, 1:], 0.6)]


def _joined(sides: Tensor, lungs: Tensor) -> Tensor:
    """One dense field in voxels, in which each voxel of (B, 1, X, Y, Z) takes its own side."""
    fields = [expand(2 * sides[i], lungs[i, 0] > 0.5, 2) for i in range(len(sides))]
    return fields[0][None] if len(fields) == 1 else torch.stack(fields)


def _completed(masks: Tensor | None, image: Tensor) -> Tensor:
    if masks is not None:
        return precise(masks)
    dark = blur(image.chunk(2, dim=1)[1][:, :1] < -0.5, 1.0) > 0.5
    return torch.cat([dark, torch.ones_like(dark)], dim=1).to(precise(image))
