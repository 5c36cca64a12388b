"""Writes files so that they appear whole or not at all."""

import csv
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from slipwarp.errors import InputError


def check_writable(folder: Path, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work, a folder that cannot take these files or in which one of them is an input."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is a file, not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is read-only.")
    sources = [path for path in inputs if path.exists()]
    for target in (folder / name for name in names):
        if target.is_dir():
            raise InputError(f"Cannot write {target}: it is a folder.")
        if target.exists() and any(target.samefile(source) for source in sources):
            raise InputError(f"Cannot write {target}: it is one of the inputs. Choose another output folder.")


@contextmanager
def staged(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """A scratch folder, whose files replace those in `folder` once all are written.

    Of several names, the last is removed first and arrives last, so while it is there the files belong together.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as scratch:
            yield Path(scratch)
            for name in names:
                with Path(scratch, name).open("rb+") as stream:
                    os.fsync(stream.fileno())
            if len(names) > 1:
                (folder / names[-1]).unlink(missing_ok=True)
            for name in names:
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def write_table(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """As CSV, with a column for every key of any row."""

    def cell(value: object) -> object:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # A spreadsheet would run it as a formula.
        return f"{value:.4g}" if isinstance(value, float) else value

    with (
        staged(path.parent, [path.name]) as scratch,
        (scratch / path.name).open("w", newline="", encoding="utf-8") as stream,
    ):
        writer = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
