"""Similarities and regularisers for training and for per-pair refinement."""

from slipwarp.losses.correlation import LocalCorrelationLoss
from slipwarp.losses.dice import DiceLoss
from slipwarp.losses.discontinuity import DiscontinuityLoss, MagnitudeLoss
from slipwarp.losses.mutual_information import MutualInformationLoss
from slipwarp.losses.normalized_correlation import LocalNormalizedCrossCorrelationLoss
from slipwarp.losses.sliding import SlidingLoss
from slipwarp.losses.smoothness import BendingEnergyLoss, DiffusionLoss, FoldingLoss, TotalVariationLoss
from slipwarp.losses.weighted import WeightedSum

__all__ = [
    "BendingEnergyLoss",
    "DiceLoss",
    "DiffusionLoss",
    "DiscontinuityLoss",
    "FoldingLoss",
    "LocalCorrelationLoss",
    "LocalNormalizedCrossCorrelationLoss",
    "MagnitudeLoss",
    "MutualInformationLoss",
    "SlidingLoss",
    "TotalVariationLoss",
    "WeightedSum",
]
