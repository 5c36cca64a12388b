"""The phantom, and motion with known truth."""

from slipwarp.synthesis.breathing import Breathing
from slipwarp.synthesis.pairs import KnownPair, breathe
from slipwarp.synthesis.phantom import Phantom

__all__ = ["Breathing", "KnownPair", "Phantom", "breathe"]
