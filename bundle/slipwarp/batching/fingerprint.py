"""Says whether a stored result was made from these very inputs and settings."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

import slipwarp
from slipwarp.data.images import naming
from slipwarp.describing import described
from slipwarp.pipeline import Pipeline

_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file *:) *(.+?)\s*$", re.MULTILINE | re.IGNORECASE)


def of_inputs(files: Mapping[str, Path], choices: Mapping[str, Any]) -> str:
    """From the files' content. Their places and dates do not count, so a cohort may be copied or mounted anew."""
    return _digest({role: _of_content(path) for role, path in files.items()}, choices)


def of_method(pipeline: Pipeline) -> str:
    """From the version, every setting but the device, and the weights themselves."""
    options = {key: value for key, value in described(pipeline).items() if key not in ("device", "settings")}
    state = {} if pipeline.network is None else pipeline.network.state_dict()
    weights = [hashlib.sha256(w.cpu().flatten().view(torch.uint8).numpy()).hexdigest() for w in state.values()]
    return _digest(slipwarp.__version__, pipeline.settings["preset"], options, weights)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _of_content(path: Path) -> list[str]:
    with naming(str(path)):
        return [_of_file(file, _stamp(file)) for file in _parts(path)]


def _parts(path: Path) -> list[Path]:
    """A folder's files, or a file and the voxels that its header points to."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    if path.suffix.lower() not in (".mhd", ".nhdr") or not (match := _DATA_FILE.search(path.read_bytes())):
        return [path]
    voxels = path.parent / os.fsdecode(match[1])
    return [path, voxels] if voxels.is_file() else [path, *_parts(path.parent)]  # Or else a list of slices.


def _stamp(path: Path) -> tuple[int, ...]:
    state = path.stat()
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns


@lru_cache(maxsize=4096)  # An atlas is in every pair.
def _of_file(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
