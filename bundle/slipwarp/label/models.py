"""The weights that a request may name."""

from pathlib import Path

from slipwarp.errors import InputError

FINE_TUNED = "fine_tuned.pt"


def weights_file(bundle: Path, name: str) -> Path:
    """A file of the bundle's `models` folder, by name or by path, and never one from elsewhere."""
    files = sorted((bundle / "models").glob("*.pt"))
    if (path := bundle / "models" / name) not in files:
        raise InputError(f"There are no weights {name!r}. model_filename may be {', '.join(p.name for p in files)}.")
    return path
