"""The first step of every workflow: catches what `python -m monai.bundle` would take wrongly and in silence."""

import inspect
import json
import sys
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow, create_workflow, load, update_kwargs
from monai.utils import ensure_tuple

from slipwarp.callers import arguments_of, calling_object
from slipwarp.configuration import apply_settings, referred_to
from slipwarp.errors import InputError, show_input_errors_in_one_line
from slipwarp.label.fine_tuning import adopt_request, is_request
from slipwarp.weights import with_weights

_PATHS = ("fixed", "moving", "initial", "weights", "compare_to", "bundle_root")
_PATH_ENDINGS = ("_dir", "_mask", "_labels")
_READ_BY_MONAI = ("run", "finalize", "inference", "training", "evaluating", "bundle_root")
_JSON_WORDS = ("true", "false", "null")
_CONFIG_SYNTAX = ("$", "@", "%")


def start() -> None:
    """Refuse unknown options, keep values as they were meant, and show bad input in one line."""
    show_input_errors_in_one_line()
    workflow, call = calling_object(ConfigWorkflow), arguments_of(create_workflow)
    if workflow is None or call is None:
        return
    given = update_kwargs(call["args_file"], **call["kwargs"])
    overrides = {key: value for key, value in given.items() if not _is_runner_argument(key)}
    files = call["config_file"]
    files = files.split(",") if isinstance(files, str) and not Path(files).is_file() else ensure_tuple(files)
    if given.get("tracking"):
        raise InputError("Experiment tracking is not supported. Training writes TensorBoard logs to output_dir.")
    if is_request(workflow.parser):
        adopt_request(workflow)
    else:
        typed = {key: text for key, text in _typed().items() if key in call["kwargs"] and not _is_runner_argument(key)}
        constants = _constants(typed)
        written = _checked(workflow, files, overrides | constants)
        workflow.parser.update(constants)
        _restore_paths(workflow.parser, written.get(), typed)
    workflow.parser.parse()
    _check_loaded_weights(workflow)


def _is_runner_argument(name: str) -> bool:
    return any(name in inspect.signature(function).parameters for function in (ConfigWorkflow, create_workflow))


def _checked(workflow: ConfigWorkflow, files: Any, overrides: Mapping[str, Any]) -> ConfigParser:
    """The config as it was written, before MONAI's parser changed its text."""
    base, *overlays = (ConfigParser.load_config_file(path) or {} for path in files)
    written = ConfigParser({"_meta_": workflow.parser.get("_meta_"), **base})
    used = {*_READ_BY_MONAI, workflow.init_id, workflow.run_id, workflow.final_id, *referred_to([overlays, overrides])}
    # One overlay may serve both training and inference.
    siblings = (workflow.config_root_path / name for name in ("inference.json", "train.json"))
    shared = ConfigParser.load_config_files([path for path in siblings if path.is_file()])
    for path, overlay in zip(files[1:], overlays, strict=True):
        apply_settings(written, overlay, f" in {path}", {*used, *shared})
    preset = written.get("preset")
    apply_settings(written, overrides, "", used)
    # The entry only names the preset in result.json, so setting it alone would mislabel the result.
    if written.get("preset") != preset:
        raise InputError(
            f"A preset is an overlay here, not an option: give --config_file \"['{files[0]}', "
            f"'{workflow.config_root_path / 'fast.json'}']\" for fast, and likewise for the others."
        )
    return written


def _typed() -> dict[str, str]:
    """The options' text on the command line. fire reads 1e3 as 1000.0, a,b as two names and run#2 as run."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    words = sys.argv[1:] if spec and spec.name == "monai.bundle.__main__" else []
    typed = {}
    for word, following in pairwise([*words, "--"]):
        flag, equals, text = word.partition("=")
        if flag.startswith("-") and (equals or not following.startswith("--")):
            typed[flag.lstrip("-").replace("-", "_")] = text if equals else following
    return typed


def _constants(typed: Mapping[str, str]) -> dict[str, Any]:
    """MONAI drops an override of None, and fire leaves JSON's false as text, which Python takes for true."""
    nones = {key: None for key, text in typed.items() if text == "None"}
    return nones | {key: json.loads(text) for key, text in typed.items() if text in _JSON_WORDS and not _is_path(key)}


def _is_path(key: str) -> bool:
    return key in _PATHS or key.endswith(_PATH_ENDINGS)


def _restore_paths(parser: ConfigParser, written: Mapping[str, Any], typed: Mapping[str, str]) -> None:
    """MONAI's parser turns # into :: in any text, but leaves a `Path` alone."""
    for key in filter(_is_path, written):
        # None, quotes and lists are meant for fire.
        literal = key in typed and written[key] is not None and not typed[key].startswith(("[", "'", '"'))
        value = typed[key] if literal else written[key]
        if isinstance(value, int | float):
            raise InputError(f"{key} must be a path, but was read as {value!r}. Put the path in quotes.")
        if key == "bundle_root" and value == ".":
            continue  # Activation has put the bundle's own folder there.
        if isinstance(value, list):  # The parser has already changed it in place.
            parser[key] = [Path(v.replace("::", "#")) if _is_plain_text(v) and "::" in v else v for v in value]
        elif _is_plain_text(value):
            parser[key] = Path(value) if "#" in value else value


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith(_CONFIG_SYNTAX)


def _check_loaded_weights(workflow: ConfigWorkflow) -> None:
    """`monai.bundle.load` skips the weights that do not fit, and would return a partly random network."""
    call = arguments_of(load)
    if call and not (call["net_override"] or call["copy_model_args"] or call["key_in_ckpt"]):
        network = workflow.parser.get_parsed_content("network_def")
        with_weights(network, workflow.config_root_path.parent / call["model_file"])
