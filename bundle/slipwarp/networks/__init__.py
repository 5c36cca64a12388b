"""Registration networks: (B, 2, X, Y, Z) in, (B, 3, X, Y, Z) out."""

from slipwarp.networks.affine import AffineEncoder
from slipwarp.networks.decomposition import DecompositionNetwork
from slipwarp.networks.organs import OrganHead
from slipwarp.networks.pyramid import OrganPyramid, PyramidNetwork
from slipwarp.networks.scaling import network_input
from slipwarp.networks.unet import FieldUNet
from slipwarp.networks.warp import Warp

__all__ = [
    "AffineEncoder",
    "DecompositionNetwork",
    "FieldUNet",
    "OrganHead",
    "OrganPyramid",
    "PyramidNetwork",
    "Warp",
    "network_input",
]
