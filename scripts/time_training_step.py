"""Times one training step of the discontinuity paper's network and loss, against the same step from stock parts.

python scripts/time_training_step.py [--shape '(96,128,128)'] [--repeats 5] [--device cuda]
"""

import statistics
import time
from collections.abc import Callable

import fire
import torch
from monai.losses import LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import Warp
from torch import Tensor

from slipwarp.kernels import blur, sample
from slipwarp.kernels.parallelograms import log_areas_definition
from slipwarp.losses import DiscontinuityLoss, LocalCorrelationLoss, MagnitudeLoss
from slipwarp.losses.discontinuity import stencil
from slipwarp.networks import FieldUNet

Loss = Callable[[Tensor, Tensor], Tensor]


def ours(image: Tensor, ddf: Tensor) -> Tensor:
    similarity = LocalCorrelationLoss(window=9, squared=True)(sample(image[:, :1], ddf), image[:, 1:])
    return 100 * similarity + DiscontinuityLoss()(ddf) + MagnitudeLoss()(ddf)


def stock(image: Tensor, ddf: Tensor) -> Tensor:
    """MONAI has no discontinuity or magnitude loss, so these two are plain PyTorch."""
    similarity = LocalNormalizedCrossCorrelationLoss(kernel_size=9)(Warp()(image[:, :1], ddf), image[:, 1:])
    offsets, weights = stencil(2.0, (1.0, 1.0, 1.0))
    areas = log_areas_definition(ddf, [step for offset in offsets for step in offset], weights)
    return 100 * (1 + similarity) + areas.mean() / ddf[0, 0].numel() + ddf.square().sum(1).amax().sqrt()


def seconds_per_step(loss: Loss, image: Tensor, bfloat16: bool, repeats: int) -> float:
    network = FieldUNet().to(image.device)
    optimizer, times = torch.optim.Adam(network.parameters(), 1e-4), []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(image.device.type, torch.bfloat16, enabled=bfloat16):
            ddf = network(image)
        loss(image, ddf).backward()
        optimizer.step()
        if image.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main(shape: tuple[int, int, int] = (96, 128, 128), repeats: int = 5, device: str = "cpu") -> None:
    image = blur(torch.randn(1, 2, *shape), 1.5).to(device)
    for bfloat16 in (False, True):
        theirs, mine = (seconds_per_step(loss, image, bfloat16, repeats) for loss in (stock, ours))
        precision = "bfloat16" if bfloat16 else "float32"
        print(
            f"{precision} convolutions: stock {theirs:.3f} s, slipwarp {mine:.3f} s, {theirs / mine:.1f} times as fast"
        )


if __name__ == "__main__":
    fire.Fire(main)
