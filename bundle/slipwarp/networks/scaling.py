"""The input that every network here takes."""

import torch
from torch import Tensor


def network_input(moving_hu: Tensor, fixed_hu: Tensor) -> Tensor:
    """(2, X, Y, Z): moving then fixed, as in MONAI's VoxelMorph, in thousands of HU from -1 to 1."""
    return torch.stack([moving_hu, fixed_hu]).div(1000).clamp(-1, 1)
