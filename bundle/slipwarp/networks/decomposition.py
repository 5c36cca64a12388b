"""The whole-body field as a chain of blocks, one for each region."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from slipwarp.kernels import blur, precise, sample
from slipwarp.kernels.scripting import Shape
from slipwarp.networks.levels import doubled, halved
from slipwarp.networks.organs import OrganHead
from slipwarp.networks.pyramid import OrganPyramid


def in_both(first: Tensor, second: Tensor, least_ratio: float = 0.2) -> Tensor:
    """For each channel of two (..., C, X, Y, Z) maps, whether both show it. An organ must not shrink to match none."""
    a, b = first.sum((-3, -2, -1)), second.sum((-3, -2, -1))
    return torch.minimum(a, b) > (least_ratio * torch.maximum(a, b)).clamp(min=1)


class DecompositionNetwork(nn.Module):
    """Each block sees the moving scan warped by the blocks before it, and adds its own field.

    Args:
        organs: the organ head. Its maps come in as an argument, as they are found once for each whole scan.
        blocks: {name: {"network": module, "maps": [names], "local": bool}}, in order. The names are the head's
            organs, "body" and "bone": what the block is trained to align, and what an `OrganPyramid` also sees.
            Any other module sees the two CTs. A local block acts only near its organs, and not at all if the
            scans share none of them.
        compose: compose the blocks' fields. Otherwise they are summed, as in the paper.
        block_shape: the blocks work on the input averaged down to this shape.
    """

    def __init__(
        self,
        organs: OrganHead,
        blocks: Mapping[str, Mapping[str, Any]],
        compose: bool = True,
        block_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.organs, self.compose, self.block_shape = organs, compose, block_shape and list(block_shape)
        self.map_names = (*organs.organs, "body", "bone")
        if unknown := {name for block in blocks.values() for name in block["maps"]} - set(self.map_names):
            raise ValueError(
                f"a block names {', '.join(sorted(unknown))}, but the maps are {', '.join(self.map_names)}"
            )
        self.blocks = nn.ModuleDict({name: block["network"] for name, block in blocks.items()})
        self.channels = {name: [self.map_names.index(m) for m in block["maps"]] for name, block in blocks.items()}
        self.local = {name for name, block in blocks.items() if block.get("local")}
        self._is_local = {name: name in self.local for name in blocks}

    def forward(self, image: Tensor, maps: Tensor | None = None, known: Tensor | None = None) -> Tensor:
        """(B, 2, X, Y, Z) from `network_input`, in axial slices -> (B, 3, X, Y, Z) in voxels.

        Args:
            maps: (B, 2, maps, X, Y, Z), moving then fixed. Without them, the images alone are matched.
            known: (B, 2, X, Y, Z), where each scan has voxels.
        """
        return _resized_field(self._totals(image, maps, known)[-1], image.shape[2:])

    def chain(self, image: Tensor, maps: Tensor | None, known: Tensor | None) -> dict[str, Tensor]:
        """For each block's name, the field up to and with it."""
        totals = zip(self.blocks, self._totals(image, maps, known), strict=True)
        return {name: _resized_field(total, image.shape[2:]) for name, total in totals}

    def prepared(self, image: Tensor, maps: Tensor | None, known: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The three inputs as the blocks see them."""
        image, shape = precise(image), self.block_shape
        if maps is None:
            maps = torch.zeros_like(image)[:, :, None].expand(-1, -1, len(self.map_names), -1, -1, -1)
        if known is None:
            known = torch.ones_like(image)
        if shape is None:
            return image, maps, known
        parts = [functional.interpolate(part, shape, mode="area") for part in [image, maps.flatten(1, 2), known]]
        return parts[0], parts[1].unflatten(1, (2, -1)), parts[2]

    def stages(
        self, name: str, before: Tensor, image: Tensor, maps: Tensor, known: Tensor, every: bool = True
    ) -> list[Tensor]:
        """The whole field after one block, given the field before it. With `every`, after each of its updates."""
        block, (scans, masks) = self.blocks[name], self._inputs(name, before, image, maps, known)
        if isinstance(block, OrganPyramid):
            fields = block.stages(scans, masks) if every else [block(scans, masks)]
        else:
            fields = [block(_without_maps(scans))]
        totals, reach = [], masks[:, :1]
        for field in reversed(fields):
            while field.shape != before.shape:
                before, reach = halved(before) / 2, halved(reach)
            totals.append(self._added(before, field, reach))
        return totals[::-1]

    def _totals(self, image: Tensor, maps: Tensor | None, known: Tensor | None) -> list[Tensor]:
        image, prepared_maps, prepared_known = self.prepared(image, maps, known)
        total = torch.zeros_like(image[:, :1]).repeat(1, 3, 1, 1, 1)
        totals: list[Tensor] = []
        for name, block in self.blocks.items():
            scans, masks = self._inputs(name, total, image, prepared_maps, prepared_known)
            if bool(masks[:, :1].any()):
                if hasattr(block, "side_count"):  # TorchScript's way to tell an `OrganPyramid`.
                    total = self._added(total, block(scans, masks), masks[:, :1])
                else:
                    total = self._added(total, block(_without_maps(scans)), masks[:, :1])
            totals.append(total)
        return totals

    def _inputs(self, name: str, before: Tensor, image: Tensor, maps: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """A block's channels of both scans, and its masks: where it may act, and where both scans are known."""
        channels = self.channels[name]
        moving = sample(torch.stack([image[:, 0]] + [maps[:, 0, c] for c in channels], dim=1), before)
        fixed = torch.stack([image[:, 1]] + [maps[:, 1, c] for c in channels], dim=1)
        both = known[:, 1:] * sample(known[:, :1], before, fill=0.0)
        shared = in_both(moving[:, 1:] * both, fixed[:, 1:] * both)[:, :, None, None, None]
        moving[:, 1:] *= shared
        fixed[:, 1:] *= shared
        reach = torch.ones_like(both)
        if self._is_local[name]:
            region = torch.zeros_like(both)
            for index, channel in enumerate(channels, 1):
                if channel < len(self.organs.organs):
                    region = region + moving[:, index, None] + fixed[:, index, None]
            reach = doubled(blur((10 * blur(halved(region.clamp(max=1)), 3.0)).clamp(max=1), 1.5), both.shape[2:])
        return torch.cat([moving, fixed], dim=1), torch.cat([reach, both], dim=1)

    def _added(self, before: Tensor, field: Tensor, reach: Tensor) -> Tensor:
        field = precise(field) * reach
        return field + (sample(before, field) if self.compose else before)


def _without_maps(scans: Tensor) -> Tensor:
    return scans[:, :: scans.shape[1] // 2]


def _resized_field(ddf: Tensor, shape: Shape) -> Tensor:
    if list(ddf.shape[2:]) == list(shape):
        return ddf
    scale = (torch.tensor(shape) / torch.tensor(ddf.shape[2:])).to(ddf)
    return functional.interpolate(ddf * scale.view(3, 1, 1, 1), list(shape), mode="trilinear")
