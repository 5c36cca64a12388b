"""Registers a list of pairs."""

from slipwarp.batching.run import register_batch

__all__ = ["register_batch"]
