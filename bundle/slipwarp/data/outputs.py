"""Writes files so that they appear whole or not at all."""

import csv
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from slipwarp.errors import InputError
from slipwarp.headers import voxel_file

_SCRATCH, _LOCK = ".unfinished-", ".slipwarp.lock"
_NEW, _OLD, _PLAN = "new", "old", ".moving.json"


def check_writable(folder: Path, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work, a folder that cannot take these files or in which one of them is an input."""
    # Unlike Path.exists, this does not raise below a folder that we may not enter.
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is a file, not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is read-only.")
    sources = [file for path in inputs for file in {path, voxel_file(path)} if file.exists()]
    for target in (folder / name for name in names):
        if target.is_dir():
            raise InputError(f"Cannot write {target}: it is a folder.")
        if target.exists() and any(target.samefile(source) for source in sources):
            raise InputError(f"Cannot write {target}: it is one of the inputs. Choose another output folder.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {target}: it is read-only.")


@contextmanager
def staged(folder: Path, names: Sequence[str], outdated: Callable[[], Iterable[str]] = tuple) -> Iterator[Path]:
    """A scratch folder, whose files replace those in `folder` once all are written. Any failure changes nothing.

    Of several names, the last leaves first and arrives last, so while it is there the files belong together.
    `outdated` names further files to remove. It is called while no other writer can change the folder.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _scratch(folder) as scratch:
            yield scratch / _NEW
            for name in names:
                with (scratch / _NEW / name).open("rb+") as stream:
                    os.fsync(stream.fileno())
            with _locked(folder):
                _move_in(scratch, names, list(outdated()))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def recover(folder: Path) -> None:
    """Put back what a killed writer had moved aside, and delete what it left, if the folder lets us."""
    if any(folder.glob(f"{_SCRATCH}*")):
        with suppress(OSError), _locked(folder):
            pass


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder to ourselves, cleared of dead writers' scratch folders. A living writer holds the lock in its own."""
    with FileLock(folder / _LOCK):
        try:
            for scratch in folder.glob(f"{_SCRATCH}*"):
                with suppress(OSError):  # Timeout is one; so is another user's scratch folder.
                    with FileLock(scratch / _LOCK, timeout=0):
                        _undo(scratch)
                    shutil.rmtree(scratch)
            yield
        finally:
            with suppress(OSError):  # Those who wait notice this. Windows refuses, and filelock deletes it there.
                (folder / _LOCK).unlink()


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        with _locked(folder):
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
            stack.callback(recover, folder)  # Once our own lock is free, this scratch folder is a dead writer's too.
            stack.enter_context(FileLock(scratch / _LOCK))
        for part in (_NEW, _OLD):
            (scratch / part).mkdir()
        yield scratch


def _move_in(scratch: Path, names: Sequence[str], outdated: Sequence[str]) -> None:
    folder = scratch.parent
    if len(names) > 1 or outdated:  # One file alone is replaced in one step.
        (scratch / _NEW / _PLAN).write_text(json.dumps(list(names)), encoding="utf-8")
        (scratch / _NEW / _PLAN).replace(scratch / _PLAN)
        for name in (*reversed(names), *outdated):
            if (folder / name).is_file():
                (folder / name).replace(scratch / _OLD / name)
    for name in names:
        (scratch / _NEW / name).replace(folder / name)
    (scratch / _PLAN).unlink(missing_ok=True)


def _undo(scratch: Path) -> None:
    """Reverse a `_move_in` that did not finish. If this is cut short too, it can be run again."""
    if not (scratch / _PLAN).exists():
        return
    folder, names = scratch.parent, [Path(name).name for name in json.loads((scratch / _PLAN).read_bytes())]
    for name in reversed(names):
        if not (scratch / _NEW / name).exists() and (folder / name).exists():
            (folder / name).replace(scratch / _NEW / name)
    for path in sorted((scratch / _OLD).iterdir(), key=lambda path: path.name == names[-1]):
        path.replace(folder / path.name)
    (scratch / _PLAN).unlink()


def write_table(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """As CSV, with a column for every key of any row."""

    def cell(value: object) -> object:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # A spreadsheet would run it as a formula.
        return f"{value:.4g}" if isinstance(value, float) else value

    encoding = "utf-8" if str(rows).isascii() else "utf-8-sig"  # Without the mark, Excel garbles accents.
    with (
        staged(path.parent, [path.name]) as scratch,
        (scratch / path.name).open("w", newline="", encoding=encoding) as stream,
    ):
        writer = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
