"""Registration networks: (B, 2, X, Y, Z) in, (B, 3, X, Y, Z) out."""

from slipwarp.networks.pyramid import PyramidNetwork
from slipwarp.networks.scaling import network_input

__all__ = ["PyramidNetwork", "network_input"]
