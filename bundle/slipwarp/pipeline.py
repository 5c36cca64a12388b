"""Read, register, write: what every inference config builds, and every interface runs."""

import os
import sys
import time
import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slipwarp.data import ImageSource, read_image, read_transform
from slipwarp.data.images import path_of
from slipwarp.data.labels import LabelValues, read_labels
from slipwarp.data.stored import FILES
from slipwarp.describing import described
from slipwarp.devices import default_device
from slipwarp.errors import InputError
from slipwarp.geometry import Image
from slipwarp.inferers import Estimate, RegistrationInferer
from slipwarp.report import REPORT
from slipwarp.result import Result, check_folder
from slipwarp.synthesis import Phantom
from slipwarp.threads import side_by_side
from slipwarp.weights import with_weights


class Pipeline:
    """An inferer with its network.

    Args:
        weights: the network's state dict. The network is used only if the inferer has a prediction stage.
        label_values: what the values of organ label files mean; see `read_labels`.
        save_blocks: results also save each block's field, and the image warped up to it.
        model, preset: names for `result.json`.
    """

    def __init__(
        self,
        inferer: RegistrationInferer,
        network: nn.Module | None = None,
        weights: str | None = None,
        device: str | None = None,
        label_values: LabelValues = None,
        save_blocks: bool = False,
        model: str = "",
        preset: str = "",
    ) -> None:
        self.inferer, self.device, self.network = inferer, _usable(device or default_device()), None
        self.label_values, self.save_blocks = label_values, is_on(save_blocks, "save_blocks")
        self.settings = {"model": model, "preset": preset, "device": str(self.device), "inferer": described(inferer)}
        if inferer.prediction is not None:
            if network is None or weights is None:
                raise InputError("This preset needs a network and its weights. --preset refine needs neither.")
            self.network = with_weights(network, weights).to(self.device)
            self.settings |= {"network": type(network).__name__, "weights": Path(weights).name}

    def __call__(
        self,
        fixed: ImageSource,
        moving: ImageSource,
        initial: Any = None,
        fixed_series: str | int | None = None,
        moving_series: str | int | None = None,
        neighbour: Estimate | None = None,
        **masks: ImageSource,
    ) -> Result:
        """The options are those of `RegistrationInferer.estimate`. Files may stand for `initial`, masks and labels."""
        began = time.perf_counter()
        scans = read_scans(fixed, moving, fixed_series, moving_series)
        images: dict[str, Any] = {"fixed": scans[0], "moving": scans[1]}
        images |= {name: self._read_mask(mask, name) for name, mask in masks.items() if mask is not None}
        start = None if initial is None else read_transform(initial)
        read = time.perf_counter() - began
        estimate, device = self._estimate(initial=start, neighbour=neighbour, **images)
        seconds = {"read": read, **estimate.seconds, "total": time.perf_counter() - began}
        settings = self.settings | {
            "device": str(device),
            "given": [*list(images)[2:], *["initial"] * (start is not None)],
        }
        return Result(
            images["fixed"],
            images["moving"],
            estimate,
            settings,
            seconds,
            paths(initial, fixed, moving, *masks.values()),
            self.save_blocks,
        )

    def run(self, fixed: Any, moving: Any, output_dir: str, report: bool | str = True, **options: Any) -> None:
        """The `inference` workflow. With no scans at all, it shows itself on the phantom."""
        report = is_on(report, "report")
        check_folder(Path(str(output_dir)).expanduser(), report, paths(fixed, moving, *options.values()))
        if fixed is None and moving is None:
            print("No --fixed and --moving were given, so a generated phantom is registered.", file=sys.stderr)
            phantom = Phantom().pair()
            fixed, moving = phantom.fixed, phantom.moving
        elif fixed is None or moving is None:
            raise InputError("Give both --fixed and --moving.")
        save_and_report(self(fixed, moving, **options), str(output_dir), report)

    def _estimate(self, **inputs: Any) -> tuple[Estimate, torch.device]:
        try:
            return self.inferer.estimate(network=self.network, device=self.device, **inputs), self.device
        except torch.OutOfMemoryError:
            warnings.warn("The GPU has too little memory for these scans, so the CPU is used.", stacklevel=2)
        network = None if self.network is None else deepcopy(self.network).cpu()
        return self.inferer.estimate(network=network, device="cpu", **inputs), torch.device("cpu")

    def _read_mask(self, source: ImageSource, name: str) -> Image:
        if name.endswith("labels") and self.inferer.guidance is not None:
            return read_labels(source, self.inferer.guidance.organs, self.label_values)
        return read_image(source, name.replace("_", " "))


def read_scans(
    fixed: ImageSource, moving: ImageSource, fixed_series: str | int | None, moving_series: str | int | None
) -> tuple[Image, Image]:
    return side_by_side(
        partial(read_image, fixed, "fixed scan", fixed_series),
        partial(read_image, moving, "moving scan", moving_series),
    )


def save_and_report(result: Result, out_dir: str | os.PathLike[str], report: bool = True) -> None:
    """A failed result is saved too, for inspection, and then ends the command."""
    result.save(out_dir, report)
    print(f"{result}\nWrote {', '.join([*FILES, *[REPORT] * report])} to {out_dir}")
    if result.failure:
        raise InputError(f"Registering {result.moving.name} to {result.fixed.name} failed: {result.failure}.")


def is_on(value: object, option: str) -> bool:
    """Command lines pass "false" as text, which Python takes for true."""
    if str(value).lower() not in ("true", "1", "false", "0"):
        raise InputError(f"--{option} takes true or false, not {value!r}.")
    return str(value).lower() in ("true", "1")


def paths(*sources: Any) -> tuple[Path, ...]:
    return tuple(path for source in sources if (path := path_of(source)))


def _usable(device: str) -> torch.device:
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
