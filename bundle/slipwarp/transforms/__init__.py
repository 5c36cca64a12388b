"""MONAI transforms over the layers before."""

from slipwarp.transforms.sliding import RandSlidingMotion, RandSlidingMotiond

__all__ = ["RandSlidingMotion", "RandSlidingMotiond"]
