"""Turns what MONAI Label's train endpoint sets in `train.json` into this project's options."""

import json
import os
import shutil
from datetime import datetime
from pathlib import Path

from monai.bundle import ConfigParser, ConfigWorkflow

from slipwarp.configuration import apply_settings
from slipwarp.data.layouts.files import stem
from slipwarp.data.outputs import staged
from slipwarp.errors import InputError
from slipwarp.label.models import FINE_TUNED, weights_file

_DATALIST = "datalist.json"


def is_request(parser: ConfigParser) -> bool:
    return "train::dataset::data" in parser and "train::trainer::max_epochs" in parser


def adopt_request(workflow: ConfigWorkflow) -> None:
    """MONAI Label sets the entries of a segmentation bundle."""
    from slipwarp.label.datastore import stated_label_values

    parser, bundle = workflow.parser, workflow.config_root_path.parent
    epochs, device = parser["train::trainer::max_epochs"], parser["device"]
    if not isinstance(epochs, int) or epochs < 1:
        raise InputError(f"max_epochs must be a whole number from 1, not {epochs!r}.")
    if not device.replace(":", "").isalnum():  # The config would run other text as code.
        raise InputError(f"There is no device {device!r}.")
    if not (loaders := parser["train::handlers"]):  # MONAI Label would train from nothing.
        raise InputError(f"Cannot fine-tune: there are no such weights as model_filename in {bundle / 'models'}.")
    weights = weights_file(bundle, _restored(loaders[0]["load_path"]))
    training, validation = (
        [{key: _restored(path) for key, path in scan.items()} for scan in parser.get(f"{part}::dataset::data", [])]
        for part in ("train", "validate")
    )
    if not training:
        raise InputError("Cannot fine-tune: no scan is left to train on. Submit labels first, or lower val_split.")
    by_organs = "organs" in parser
    # Organs are scored between two scans.
    held_out = [stem(Path(scan["image"])) for scan in validation] if len(validation) > by_organs else []

    # Under torchrun, all processes must agree on the folder.
    folder = bundle / "fine_tuning" / os.environ.get("TORCHELASTIC_RUN_ID", f"{datetime.now():%Y-%m-%d_%H%M%S}")
    with staged(folder, [_DATALIST]) as scratch:
        datalist = {"labels": stated_label_values(), "training": training + validation}
        (scratch / _DATALIST).write_text(json.dumps(datalist, indent=2), encoding="utf-8")

    for section, key in (
        ("train", "handlers"),
        ("train::trainer", "max_epochs"),
        ("train::dataset", "data"),
        ("validate::dataset", "data"),
    ):
        parser[section].pop(key, None)
    overlay = bundle / "configs" / "label_train.json"
    apply_settings(parser, ConfigParser.load_config_file(overlay), f" in {overlay}")
    parser.update({"dataset_dir": folder / _DATALIST, "output_dir": folder, "bundle_root": bundle})
    # A set, because the parser would read each name in a list as config text.
    parser.update({"weights": weights, "epochs": epochs, "held_out": set(held_out) or 0})
    workflow.run_id = workflow.run_id or "run"  # 3D Slicer sends an empty one.


def _restored(path: str) -> str:
    """MONAI's parser turns # into :: in any text."""
    return path.replace("::", "#")


def publish(output_dir: Path, bundle: Path) -> None:
    """Offer a run's weights to later requests. The shipped ones stay as they are."""
    if os.environ.get("RANK", "0") == "0":
        with staged(bundle / "models", [FINE_TUNED]) as scratch:
            shutil.copyfile(output_dir / "model.pt", scratch / FINE_TUNED)
        print(f"Wrote {bundle / 'models' / FINE_TUNED}. Requests use it if their model_filename is {FINE_TUNED}.")
