"""Stacks of slices as data URLs, each one tall grey picture that the page's script colours."""

import base64
import io

import PIL.Image
import torch
from torch import Tensor

_QUALITIES = (85, 72, 55, 35, 15, 5, 1)


def as_jpeg(slices: Tensor, most_bytes: float) -> str:
    """(slices, rows, columns) from 0 to 255, at the best quality that fits."""
    picture = _picture(slices)
    for quality in _QUALITIES:
        picture.save(stream := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if stream.tell() <= most_bytes:
            break
    return f"data:image/jpeg;base64,{as_text(stream.getvalue())}"


def as_png(slices: Tensor) -> str:
    """For codes that must arrive unchanged, and are mostly alike."""
    _picture(slices).save(stream := io.BytesIO(), "PNG", compress_level=3)
    return f"data:image/png;base64,{as_text(stream.getvalue())}"


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _picture(slices: Tensor) -> PIL.Image.Image:
    if slices.is_floating_point():
        slices = slices.nan_to_num(0).clamp_(0, 255).round_()
    return PIL.Image.fromarray(slices.to(torch.uint8).flatten(0, 1).contiguous().cpu().numpy())
