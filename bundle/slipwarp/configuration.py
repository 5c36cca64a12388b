"""Builds a pipeline from a model's inference config, a preset and the user's overlays."""

import inspect
import os
import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ComponentLocator, ConfigComponent, ConfigParser, ReferenceResolver
from monai.bundle.utils import merge_kv

from slipwarp.data.images import naming
from slipwarp.errors import InputError, root_cause
from slipwarp.pipeline import Pipeline
from slipwarp.weights import ROOT, config_folders

Overlays = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
PRESETS = ("best", "fast", "network", "refine", "paper")
"""`best` is inference.json itself, and each of the others an overlay of the same name beside it."""
_LOCATOR = ComponentLocator()  # Shared, because each new one searches all of MONAI.


def models() -> list[str]:
    return list(config_folders())


def build_pipeline(
    model: str, preset: str, overlays: Overlays = (), overrides: Mapping[str, Any] | None = None, root: Path = ROOT
) -> Pipeline:
    """Later settings win: the model's config, the preset, each overlay in turn, then the overrides.

    `root` is a downloaded bundle whose configs and weights to use, in place of this package's.
    """
    folders = config_folders(root)
    for kind, name, known in (("model", model, list(folders)), ("preset", preset, PRESETS)):
        if name not in known:
            raise InputError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")
    folder = folders[model]
    files = [folder / "inference.json", *([] if preset == "best" else [folder / f"{preset}.json"])]
    parser = ConfigParser(ConfigParser.load_config_files(files))
    parser.locator = _LOCATOR
    if "bundle_root" in parser:
        parser["bundle_root"] = root
    for path in [overlays] if isinstance(overlays, str | os.PathLike) else overlays:
        with naming(str(path)):
            apply_settings(parser, ConfigParser.load_config_file(Path(path).expanduser()) or {}, f" in {path}")
    apply_settings(parser, overrides or {}, "")
    try:
        return parser.get_parsed_content("pipeline")
    except Exception as error:
        cause = root_cause(error)
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"Cannot use this config: {' '.join(str(cause).split())}") from error


def apply_settings(
    parser: ConfigParser, settings: Mapping[str, Any], where: str, allowed: Collection[str] = ()
) -> None:
    """Lay settings over a config. MONAI accepts any new key and ignores it, which hides a typing mistake.

    A new entry must be one that the settings refer to, or one of `allowed`.
    """
    allowed = {*allowed, *referred_to(settings)}
    for key, value in settings.items():
        *parents, name = ReferenceResolver.split_id(str(key).removeprefix("+"))
        top = (*parents, name)[0]
        if top not in parser and top not in allowed:
            raise _unknown(top, list(parser.get()), where)
        if parents and isinstance(parent := parser.get("::".join(parents)), dict) and name not in parent:
            _check_new_entry(parent, name, value, f" of {'::'.join(parents)}{where}")
        try:
            merge_kv(parser, key, value)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"There is no option {key!r}{where}.") from error


def referred_to(settings: object) -> set[str]:
    """The top-level entries that references and macros name."""
    return set(re.findall(r"[@%](\w+)", str(settings)))


def _check_new_entry(parent: dict[str, Any], name: str, value: Any, where: str) -> None:
    """A component takes its own arguments. A plain table takes any name but a near miss of one that it has."""
    target = ConfigComponent(parent, locator=_LOCATOR).resolve_module_name()
    if callable(component := locate(target) if isinstance(target, str) else target):
        parameters = inspect.signature(component).parameters
        if name in parameters or name in ConfigComponent.non_arg_keys:
            return
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            raise _unknown(name, list(parameters), where)
    if not isinstance(value, Mapping) and get_close_matches(name, list(map(str, parent)), cutoff=0.8):
        raise _unknown(name, list(parent), where)


def _unknown(name: str, known: list[str], where: str) -> InputError:
    close = get_close_matches(name, list(map(str, known)), n=1)
    return InputError(f"There is no option {name!r}{where}." + (f" Did you mean {close[0]!r}?" if close else ""))
