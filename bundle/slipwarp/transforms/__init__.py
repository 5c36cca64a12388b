"""Registration and synthetic motion as MONAI transforms."""

from slipwarp.transforms.registration import Register, Registerd
from slipwarp.transforms.sliding import RandSlidingMotion, RandSlidingMotiond

__all__ = ["RandSlidingMotion", "RandSlidingMotiond", "Register", "Registerd"]
