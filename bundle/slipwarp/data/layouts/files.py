"""Looking through folders that also hold hidden and stray files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from slipwarp.data import itk_formats, nifti

_VOLUME_SUFFIXES = nifti.SUFFIXES + itk_formats.IMAGE_SUFFIXES
_HIDDEN = (".", "__MACOSX", "~$", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")
_DEEPEST = 4


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts case2 before case10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.lower()))], name


def visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith(_HIDDEN))
    return sorted(paths, key=lambda path: (natural_key(stem(path)), path.name))


def files_below(folder: Path, suffixes: tuple[str, ...], depth: int = _DEEPEST) -> list[Path]:
    """Archives unpack to varying depths, so published datasets are found by their files' names."""
    found = []
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(_HIDDEN)):
            if entry.is_dir() and depth and os.access(entry, os.R_OK):
                found += files_below(Path(entry), suffixes, depth - 1)
            elif entry.name.lower().endswith(suffixes):
                found.append(Path(entry))
    return sorted(found)


def nearest(candidates: list[Path], path: Path) -> Path | None:
    """The candidate that shares most folders with `path`."""
    return max(candidates, key=lambda other: len(set(other.parents) & set(path.parents)), default=None)


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(_VOLUME_SUFFIXES) and not path.is_dir()


def stem(path: Path) -> str:
    """The name without an image suffix. Other dots stay, as in a DICOM UID."""
    return next((path.name[: -len(s)] for s in _VOLUME_SUFFIXES if path.name.lower().endswith(s)), path.name)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from error


def located(entry: str, folder: Path) -> Path:
    """A path in a list, which is relative to the list's folder and may have been written on Windows."""
    return Path(os.path.normpath(folder / os.path.expanduser(entry.replace("\\", "/"))))  # noqa: PTH111


def listed_path(entry: Any, folder: Path) -> Path:
    """As `located`, for a file that must exist."""
    if not isinstance(entry, str) or not entry.strip():
        raise ValueError(f"it lists {entry!r} where one path is needed")
    path = located(entry, folder)
    if not path.exists():
        raise ValueError(f"it lists {entry}, and there is no {path}")
    return path
