"""A stored result's field, in the forms that other programs take."""

from slipwarp.exports.exporting import export

__all__ = ["export"]
