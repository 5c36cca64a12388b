"""Registration networks: (B, 2, X, Y, Z) in, (B, 3, X, Y, Z) out."""

from slipwarp.networks.organs import OrganHead
from slipwarp.networks.pyramid import PyramidNetwork
from slipwarp.networks.scaling import network_input
from slipwarp.networks.unet import FieldUNet

__all__ = ["FieldUNet", "OrganHead", "PyramidNetwork", "network_input"]
