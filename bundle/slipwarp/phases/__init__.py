"""Registers the phases of a 4D-CT to one of them."""

from slipwarp.phases.run import register_series
from slipwarp.phases.series import Series

__all__ = ["Series", "register_series"]
