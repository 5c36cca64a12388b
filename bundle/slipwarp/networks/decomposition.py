"""The whole-body field as a chain of blocks, one for each region."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from slipwarp.kernels import blur, precise, sample
from slipwarp.networks.levels import doubled, halved
from slipwarp.networks.organs import OrganHead
from slipwarp.networks.pyramid import OrganPyramid

_LEAST_SIZE_RATIO = 0.2
_REACH_VOXELS = 6.0


def in_both(first: Tensor, second: Tensor) -> Tensor:
    """For each channel of two (..., C, X, Y, Z) maps, whether both show it. An organ must not shrink to match none."""
    a, b = first.sum((-3, -2, -1)), second.sum((-3, -2, -1))
    return torch.minimum(a, b) > (_LEAST_SIZE_RATIO * torch.maximum(a, b)).clamp(min=1)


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
        self.organs, self.compose, self.block_shape = organs, compose, block_shape
        self.map_names = (*organs.organs, "body", "bone")
        if unknown := {name for block in blocks.values() for name in block["maps"]} - set(self.map_names):
            raise ValueError(
                f"a block names {', '.join(sorted(unknown))}, but the maps are {', '.join(self.map_names)}"
            )
        self.blocks = nn.ModuleDict({name: block["network"] for name, block in blocks.items()})
        self.channels = {name: [self.map_names.index(m) for m in block["maps"]] for name, block in blocks.items()}
        self.local = {name for name, block in blocks.items() if block.get("local")}

    def forward(self, image: Tensor, maps: Tensor | None = None, known: Tensor | None = None) -> Tensor:
        """(B, 2, X, Y, Z) from `network_input`, in axial slices -> (B, 3, X, Y, Z) in voxels.

        Args:
            maps: (B, 2, maps, X, Y, Z), moving then fixed. Without them, the images alone are matched.
            known: (B, 2, X, Y, Z), where each scan has voxels.
        """
        *_, (_, total) = self.chain(image, maps, known)
        return total

    def chain(self, image: Tensor, maps: Tensor | None, known: Tensor | None) -> Iterator[tuple[str, Tensor]]:
        """Each block's name, and the field up to and with it."""
        shape, inputs = image.shape[2:], self.prepared(image, maps, known)
        total = torch.zeros_like(inputs[0][:, :1]).repeat(1, 3, 1, 1, 1)
        for name in self.blocks:
            total = self.stages(name, total, *inputs, every=False)[-1]
            yield name, _resized_field(total, shape)

    def prepared(self, image: Tensor, maps: Tensor | None, known: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The three inputs as the blocks see them."""
        image = precise(image)
        maps = image.new_zeros(len(image), 2, len(self.map_names), *image.shape[2:]) if maps is None else maps
        known = torch.ones_like(image) if known is None else known
        if self.block_shape is None or tuple(self.block_shape) == image.shape[2:]:
            return image, maps, known
        image, maps, known = (
            functional.interpolate(v, tuple(self.block_shape), mode="area") for v in (image, maps.flatten(1, 2), known)
        )
        return image, maps.unflatten(1, (2, -1)), known

    def stages(
        self, name: str, before: Tensor, image: Tensor, maps: Tensor, known: Tensor, every: bool = True
    ) -> list[Tensor]:
        """The whole field after one block, given the field before it. With `every`, after each of its updates."""
        block, channels = self.blocks[name], self.channels[name]
        moving = sample(torch.cat([image[:, :1], maps[:, 0, channels]], dim=1), before)
        fixed = torch.cat([image[:, 1:], maps[:, 1, channels]], dim=1)
        both = known[:, 1:] * sample(known[:, :1], before, fill=0)
        shared = in_both(moving[:, 1:] * both, fixed[:, 1:] * both)[..., None, None, None]
        moving[:, 1:] *= shared
        fixed[:, 1:] *= shared
        reach = torch.ones_like(both)
        if name in self.local:
            own = [1 + i for i, channel in enumerate(channels) if channel < len(self.organs.organs)]
            region = halved((moving[:, own] + fixed[:, own]).sum(1, keepdim=True).clamp(max=1))
            reach = doubled(blur((10 * blur(region, _REACH_VOXELS / 2)).clamp(max=1), 1.5), both.shape[2:])
        if not reach.any() and not every:
            return [before]
        if isinstance(block, OrganPyramid):
            inputs = torch.cat([moving, fixed], dim=1), torch.cat([reach, both], dim=1)
            fields = block.stages(*inputs) if every else [block(*inputs)]
        else:
            fields = [precise(block(torch.cat([moving[:, :1], fixed[:, :1]], dim=1)))]
        totals = []
        for field in reversed(fields):
            while field.shape != before.shape:
                before, reach = halved(before) / 2, halved(reach)
            field = field * reach
            totals.append(field + (sample(before, field) if self.compose else before))
        return totals[::-1]


def _resized_field(ddf: Tensor, shape: Sequence[int]) -> Tensor:
    if ddf.shape[2:] == shape:
        return ddf
    scale = ddf.new_tensor(shape) / ddf.new_tensor(ddf.shape[2:])
    return functional.interpolate(ddf * scale.view(3, 1, 1, 1), tuple(shape), mode="trilinear")
