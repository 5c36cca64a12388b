"""File formats."""

from slipwarp.data.images import ImageSource, read_field, read_image, read_transform, write_field, write_image

__all__ = ["ImageSource", "read_field", "read_image", "read_transform", "write_field", "write_image"]
