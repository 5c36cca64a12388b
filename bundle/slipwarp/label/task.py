"""MONAI Label's infer task, for two scans."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from fastapi import HTTPException
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.utils.others.generic import device_list, name_to_device

from slipwarp.bundles.activation import check_version
from slipwarp.callers import calling_object
from slipwarp.configuration import PRESETS, build_pipeline
from slipwarp.data import read_image, write_field, write_image
from slipwarp.data.labels import ORGANS
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Image
from slipwarp.label.datastore import find_labels, find_scan, labelled_scans, stated_label_values
from slipwarp.label.models import FINE_TUNED, weights_file
from slipwarp.weights import config_folders

_RESULTS = ("labels", "warped", "field")
_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")
_ONE_AT_A_TIME = Lock()  # Batches run in threads, and one registration already takes every core.


def serve() -> dict[str, Any]:
    """The config's `displayable_configs`, which makes the stock app's task a `RegistrationTask`.

    The app has no other way to choose a task, and its own cannot register: it takes one grid, ignores weights that
    do not fit, writes fields that ITK misreads, and parses a request's options as config, which can run code.
    """
    task = calling_object(BundleInferTask)
    if task is not None:
        check_version(Path(task.bundle_path))
        task.__class__ = RegistrationTask
        task.labels = stated_label_values() or {organ: value for value, organ in enumerate(ORGANS, 1)}
    return {}


class RegistrationTask(BundleInferTask):
    """Registers the request's `moving` scan to its `image` with the command line's pipeline."""

    def config(self) -> dict[str, Any]:
        """What clients offer. 3D Slicer shows a list as a menu, and starts with its first item."""
        return {
            "moving": ["", *labelled_scans()],
            "moving_tag": "final",
            "preset": list(PRESETS),
            "model_filename": ["model.pt", FINE_TUNED],
            "device": device_list(),
        }

    def __call__(self, request: Mapping[str, Any], callbacks: Any = None) -> tuple[str, dict[str, Any]]:
        try:
            with _ONE_AT_A_TIME:
                return self._register(request)
        except InputError as error:
            raise HTTPException(400, str(error)) from error

    def _register(self, request: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        wanted = _choice(request, "result", _RESULTS)
        suffix = _choice(request, "result_extension", _SUFFIXES)
        if not _text(request, "moving"):
            raise InputError('There is no moving scan. Give its id in the params, as in {"moving": "exhale"}.')
        if request.get("label"):
            raise InputError("Uploaded labels are not used. Submit them to the datastore, for the moving scan.")
        if request.get("save_label") and wanted != "labels":
            raise InputError(f"Only labels can be saved in the datastore, not the result {wanted!r}.")
        _, fixed = find_scan(_text(request, "image"), "fixed")
        moving_id, moving = find_scan(_text(request, "moving"), "moving")
        tag = _text(request, "moving_tag") or "final"
        labels = _read_labels(find_labels(moving_id, tag)) if wanted == "labels" else None

        bundle, preset = Path(self.bundle_path), _choice(request, "preset", PRESETS)
        (model,) = config_folders(bundle)
        # Objects, unlike text, cannot be taken for config expressions.
        overrides: dict[str, Any] = {"device": _device(request)}
        if (name := _text(request, "model_filename")) not in ("", "model.pt"):
            overrides["weights"] = weights_file(bundle, name)
        result = build_pipeline(model, preset, overrides=overrides, root=bundle)(fixed, moving)
        if result.failure:
            raise InputError(f"Registering {moving.name} to {fixed.name} failed: {result.failure}.")

        content = result.field.warp_labels(labels) if labels else getattr(result, wanted)
        record = {"moving": moving_id, "result": wanted, "preset": preset, "weights": result.settings.get("weights")}
        record |= {"label_names": self.labels, "quality": result.quality, "latencies": result.seconds}
        return _write(content, suffix), record


def _text(request: Mapping[str, Any], key: str) -> str:
    """Clients may send a menu back whole, with the choice first."""
    value = request.get(key)
    value = next(iter(value), None) if isinstance(value, list) else value
    return "" if value is None else str(value)


def _choice(request: Mapping[str, Any], key: str, choices: Sequence[str]) -> str:
    if (value := _text(request, key) or choices[0]) not in choices:
        raise InputError(f"{key} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def _device(request: Mapping[str, Any]) -> torch.device:
    name = name_to_device(_text(request, "device"))
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise InputError(f"There is no device {name!r}.") from error


def _read_labels(path: Path) -> Image:
    labels = read_image(path)
    values = labels.values.to(torch.uint8)
    if not (values == labels.values).all():
        raise InputError(f"Cannot use {path}: its values are not whole numbers from 0 to 255.")
    return Image(values, labels.grid, labels.name)


def _write(content: Image | Field, suffix: str) -> str:
    """A temporary file, which the server deletes once it is sent."""
    handle, path = tempfile.mkstemp(suffix)
    os.close(handle)
    if isinstance(content, Field):
        write_field(content, path)
    else:
        write_image(content, path)
    return path
