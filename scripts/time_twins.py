"""Times each part against its twin in MONAI, forward and backward, and prints the table in Markdown.

python scripts/time_twins.py [--shape '(96,96,96)'] [--repeats 9] [--cpu_time]
"""

import statistics
import time
import warnings
from collections.abc import Callable

import fire
import monai
import torch
from monai import losses as stock
from monai.networks.blocks import Warp as StockWarp
from torch import Tensor, nn

from slipwarp import losses, networks
from slipwarp.kernels import blur

Twins = tuple[nn.Module, nn.Module, tuple[Tensor, ...]]
"""MONAI's part, ours, and their inputs. The inputs that require a gradient get one."""


def twins(shape: tuple[int, ...]) -> dict[str, Twins]:
    moving, fixed = (0.5 + 5 * blur(torch.randn(1, 1, *shape), 1.5) for _ in range(2))
    ddf = (60 * blur(torch.randn(1, 3, *shape), 4.0)).requires_grad_()
    organs = blur(torch.randn(1, 4, *shape), 2.0)
    images, maps = (moving.clone().requires_grad_(), fixed), (organs.sigmoid().requires_grad_(), (organs > 0).float())
    their_correlation, our_correlation = (package.LocalNormalizedCrossCorrelationLoss for package in (stock, losses))
    return {
        "`Warp`": (StockWarp(), networks.Warp(), (moving, ddf)),
        "`Warp`, zeros": (StockWarp(padding_mode="zeros"), networks.Warp(padding_mode="zeros"), (moving, ddf)),
        "`LocalNormalizedCrossCorrelationLoss`, 3 wide": (their_correlation(), our_correlation(), images),
        "`LocalNormalizedCrossCorrelationLoss`, 9 wide": (their_correlation(3, 9), our_correlation(3, 9), images),
        "`LocalCorrelationLoss`, 9 wide": (
            their_correlation(3, 9),
            losses.LocalCorrelationLoss(window=9, squared=True),
            images,
        ),
        "`MutualInformationLoss`, 23 bins": (
            stock.GlobalMutualInformationLoss(num_bins=23),
            losses.MutualInformationLoss(bins=23),
            images,
        ),
        "`DiceLoss`, 4 organs": (stock.DiceLoss(), losses.DiceLoss(), maps),
        "`DiceLoss`, squared": (stock.DiceLoss(squared_pred=True), losses.DiceLoss(squared=True), maps),
        "`DiffusionLoss`": (stock.DiffusionLoss(), losses.DiffusionLoss(), (ddf,)),
        "`BendingEnergyLoss`": (stock.BendingEnergyLoss(), losses.BendingEnergyLoss(), (ddf,)),
    }


def milliseconds(part: nn.Module, inputs: tuple[Tensor, ...], repeats: int, clock: Callable[[], float]) -> float:
    times, wanted = [], [tensor for tensor in inputs if tensor.requires_grad]
    upstream = torch.ones_like(part(*inputs))
    for _ in range(repeats + 1):
        began = clock()
        torch.autograd.grad(part(*inputs), wanted, upstream)
        times.append(clock() - began)
    return 1000 * statistics.median(times[1:])


def main(shape: tuple[int, int, int] = (96, 96, 96), repeats: int = 9, cpu_time: bool = False) -> None:
    """`cpu_time` measures the processor's time in place of the wall clock's, which suits a busy machine."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    clock = time.process_time if cpu_time else time.perf_counter
    print(f"{'x'.join(map(str, shape))} voxels, MONAI {monai.__version__}, threads: {torch.get_num_threads()}\n")
    print("| Part | MONAI, ms | slipwarp, ms | Times as fast |\n|-|-|-|-|")
    for name, (*parts, inputs) in twins(shape).items():
        theirs, ours = (milliseconds(part, inputs, repeats, clock) for part in parts)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
