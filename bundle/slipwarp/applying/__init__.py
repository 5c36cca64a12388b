"""Carries the user's files through a registration."""

from slipwarp.applying.files import apply

__all__ = ["apply"]
