"""Registration as a MONAI transform."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import ensure_tuple_rep
from torch import Tensor

from slipwarp.anatomy import kind_of
from slipwarp.api import register
from slipwarp.data import ImageSource, read_image
from slipwarp.data.images import path_of
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Image

_MODES = "bilinear", "nearest"


class Register(Transform):
    """Aligns a (1, X, Y, Z) scan with a fixed one, and gives it on that one's grid. A failure raises `InputError`.

    Args:
        fixed: for calls that give none, such as an atlas: a `MetaTensor`, or anything that `register` takes.
        model, preset, options: those of `slipwarp.register`, such as `device` or `stop_after`.
    """

    def __init__(self, fixed: ImageSource = None, model: str = "auto", preset: str = "best", **options: Any) -> None:
        self.fixed, self.model, self.preset, self.options = fixed, model, preset, options

    def __call__(self, img: MetaTensor, fixed: MetaTensor | None = None) -> MetaTensor:
        target = self.fixed if fixed is None else fixed
        if target is None:
            raise InputError("Register needs a fixed scan: give it to the constructor or to the call.")
        return _carried(img, self.field(img, target), target, "bilinear")

    def field(self, moving: ImageSource, fixed: ImageSource, **masks: ImageSource) -> Field:
        options: dict[str, Any] = {"progress": False} | self.options | masks
        result = register(fixed, moving, self.model, self.preset, **options)
        if result.failure:
            raise InputError(f"Registering {_name(moving)} to {_name(fixed)} failed: {result.failure}.")
        return result.field


class Registerd(MapTransform):
    """Dictionary form of `Register`. The first key is the moving scan; the others follow it, from any grid.

    Args:
        fixed_key: the scan to align with, which stays as it is.
        mode: for each key, "bilinear", or "nearest" for labels.
        ddf_key: gets the (3, X, Y, Z) field in voxels of the fixed scan.
        fixed_mask_key, moving_mask_key: masks, whose non-zero voxels alone guide the registration.
    """

    def __init__(
        self,
        keys: KeysCollection,
        fixed_key: Hashable,
        mode: str | Sequence[str] = "bilinear",
        ddf_key: Hashable = None,
        fixed_mask_key: Hashable = None,
        moving_mask_key: Hashable = None,
        model: str = "auto",
        preset: str = "best",
        allow_missing_keys: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.fixed_key, self.ddf_key, self.modes = fixed_key, ddf_key, ensure_tuple_rep(mode, len(self.keys))
        if not set(self.modes) <= set(_MODES):
            raise ValueError(f"mode must be {' or '.join(_MODES)}, not {mode!r}.")
        self.mask_keys = {"fixed_mask": fixed_mask_key, "moving_mask": moving_mask_key}
        self.register = Register(None, model, preset, **options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item, present = dict(data), list(self.key_iterator(data, self.modes))
        if not present:
            return item
        fixed, masks = (
            item[self.fixed_key],
            {name: item[key] for name, key in self.mask_keys.items() if key is not None},
        )
        field = self.register.field(item[self.keys[0]], fixed, **masks)
        if self.ddf_key is not None:
            item[self.ddf_key] = _on_fixed_grid(field.ddf_voxels(), field, fixed, item[self.keys[0]])
        return item | {key: _carried(item[key], field, fixed, mode) for key, mode in present}


def _carried(source: MetaTensor, field: Field, fixed: ImageSource, mode: str) -> MetaTensor:
    if not isinstance(source, MetaTensor) or source.ndim != 4:
        raise InputError("Registration transforms need MetaTensors of shape (C, X, Y, Z). Use ensure_channel_first.")
    images = [read_image(source[index : index + 1]) for index in range(len(source))]
    values = torch.stack([field.warp(one, "labels" if mode == "nearest" else kind_of(one)).values for one in images])
    return _on_fixed_grid(values.to(source.dtype) if mode == "nearest" else values, field, fixed, source)


def _on_fixed_grid(values: Tensor, field: Field, fixed: ImageSource, source: MetaTensor) -> MetaTensor:
    """With the fixed scan's geometry and history, and the source's file name, after which savers name their output."""
    result = MetaTensor(values.to(source.device))
    if isinstance(fixed, MetaTensor):
        result.copy_meta_from(fixed)
        result.meta.pop("filename_or_obj", None)
    else:
        result.affine = Image(field.vectors_mm[0], field.grid).to_meta_tensor().affine
    if "filename_or_obj" in source.meta:
        result.meta["filename_or_obj"] = source.meta["filename_or_obj"]
    return result


def _name(scan: ImageSource) -> str:
    return str(path_of(scan) or "a scan")
