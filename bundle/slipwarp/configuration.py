"""Builds a pipeline from a model's inference config, a preset and the user's overlays."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from monai.bundle import ComponentLocator, ConfigParser, ReferenceResolver
from monai.bundle.utils import merge_kv

from slipwarp.data.images import naming
from slipwarp.errors import InputError, root_cause
from slipwarp.pipeline import Pipeline
from slipwarp.weights import ROOT

Overlays = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
PRESETS = ("best", "fast", "network", "refine", "paper")
"""`best` is inference.json itself, and each of the others an overlay of the same name beside it."""
_LOCATOR = ComponentLocator()  # Shared, because each new one searches all of MONAI.


def models() -> list[str]:
    return sorted(path.parent.name for path in ROOT.glob("configs/*/inference.json"))


def build_pipeline(
    model: str, preset: str, overlays: Overlays = (), overrides: Mapping[str, Any] | None = None
) -> Pipeline:
    """Later settings win: the model's config, the preset, each overlay in turn, then the overrides."""
    for kind, name, known in (("model", model, models()), ("preset", preset, PRESETS)):
        if name not in known:
            raise InputError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")
    folder = ROOT / "configs" / model
    files = [folder / "inference.json", *([] if preset == "best" else [folder / f"{preset}.json"])]
    parser = ConfigParser(ConfigParser.load_config_files(files))
    parser.locator = _LOCATOR
    for path in [overlays] if isinstance(overlays, str | os.PathLike) else overlays:
        with naming(str(path)):
            _apply(parser, ConfigParser.load_config_file(Path(path).expanduser()) or {}, f" in {path}")
    _apply(parser, overrides or {}, "")
    try:
        return parser.get_parsed_content("pipeline")
    except Exception as error:
        cause = root_cause(error)
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"Cannot use this config: {' '.join(str(cause).split())}") from error


def _apply(parser: ConfigParser, settings: Mapping[str, Any], where: str) -> None:
    """MONAI accepts any new top-level key and ignores it, which hides a typing mistake."""
    for key, value in settings.items():
        top = ReferenceResolver.split_id(key.removeprefix("+"))[0]
        if top not in parser and f"@{top}" not in str(settings):
            close = get_close_matches(top, list(parser.get()), n=1)
            raise InputError(f"There is no option {top!r}{where}." + (f" Did you mean {close[0]!r}?" if close else ""))
        try:
            merge_kv(parser, key, value)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"There is no option {key!r}{where}.") from error
