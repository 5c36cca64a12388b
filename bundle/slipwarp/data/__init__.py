"""File formats."""

from slipwarp.data.images import (
    ImageSource,
    read_field,
    read_image,
    read_transform,
    read_volumes,
    volume_names,
    write_field,
    write_image,
)
from slipwarp.data.writing import file_names

__all__ = [
    "ImageSource",
    "file_names",
    "read_field",
    "read_image",
    "read_transform",
    "read_volumes",
    "volume_names",
    "write_field",
    "write_image",
]
