"""A stand-in for MONAI's `Warp`."""

import torch
from monai.data import MetaTensor
from monai.utils import GridSampleMode, GridSamplePadMode
from torch import Tensor, nn
from torch.nn import functional

from slipwarp.kernels import precise, sample
from slipwarp.kernels.constants import made_once


class Warp(nn.Module):
    """warped[x] = image[x + ddf[x]], with the arguments and numbers of MONAI's class.

    Positions stay in float32 under autocast, and it can be scripted. With "nearest", integer labels keep their
    type, and a position exactly halfway takes the higher voxel.

    Args:
        mode: "bilinear", "nearest" or, in 2D, "bicubic".
        padding_mode: "border", "zeros" or "reflection". Reflection and bicubic run at PyTorch's own speed.
        jitter: add a fixed random offset from 0 to 1 to every position.
    """

    def __init__(self, mode: str = "bilinear", padding_mode: str = "border", jitter: bool = False) -> None:
        super().__init__()
        self.mode, self.padding_mode = str(GridSampleMode(mode)), str(GridSamplePadMode(padding_mode))
        self.jitter = jitter

    def forward(self, image: Tensor, ddf: Tensor) -> Tensor:
        """(B, C, X, Y, Z) and (B, 3, X, Y, Z) in voxels -> (B, C, X, Y, Z). In 2D, the field has two channels."""
        axes = image.ndim - 2
        if axes not in (2, 3) or list(ddf.shape) != [len(image), axes] + list(image.shape[2:]):  # noqa: RUF005
            raise ValueError(f"A field of shape {list(ddf.shape)} does not fit an image of {list(image.shape)}.")
        values = precise(image.double() if image.dtype in (torch.int32, torch.int64) else image)
        vectors = precise(ddf).to(values.dtype)
        if self.jitter:
            vectors = vectors + _jitter(vectors)
        if self.mode == "bicubic" or self.padding_mode == "reflection":
            warped = self._with_pytorch(values, vectors)
        else:
            warped = self._with_kernel(values, vectors)
        if image.is_floating_point() or self.mode == "nearest":
            warped = warped.to(image.dtype)
        return warped if torch.jit.is_scripting() else _with_metadata(warped, image, ddf)

    def _with_kernel(self, image: Tensor, ddf: Tensor) -> Tensor:
        axes, rim = image.ndim - 2, int(self.padding_mode == "zeros")
        if rim:  # Repeating a border of zeros fades to them, as `grid_sample` does.
            image = functional.pad(image, [1] * (2 * axes))
        if axes == 2:
            image, ddf = image.unsqueeze(2), functional.pad(ddf.unsqueeze(2), [0, 0, 0, 0, 0, 0, 1, 0])
        warped = sample(image, ddf, _shifted_by(rim), None, None, self.mode == "nearest")
        return warped.squeeze(2) if axes == 2 else warped

    def _with_pytorch(self, image: Tensor, ddf: Tensor) -> Tensor:
        positions = []
        for axis, size in enumerate(ddf.shape[2:]):
            own = torch.arange(size, device=ddf.device).view([size] + [1] * (ddf.ndim - 3 - axis))
            positions.append((ddf[:, axis] + own) * 2 / max(size - 1, 1) - 1)
        return functional.grid_sample(image, torch.stack(positions[::-1], dim=-1), self.mode, self.padding_mode, True)


@made_once
def _shifted_by(voxels: int) -> Tensor:
    return torch.cat([torch.eye(3), torch.full((3, 1), float(voxels)), torch.eye(3)], dim=1)


@torch.jit.unused
def _jitter(ddf: Tensor) -> Tensor:
    return torch.rand(
        ddf.shape, generator=torch.Generator(ddf.device).manual_seed(0), dtype=ddf.dtype, device=ddf.device
    )


@torch.jit.unused
def _with_metadata(warped: Tensor, image: Tensor, ddf: Tensor) -> Tensor:
    source = next((tensor for tensor in (image, ddf) if isinstance(tensor, MetaTensor)), None)
    return warped if source is None else MetaTensor(warped).copy_meta_from(source)
