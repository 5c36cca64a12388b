"""Each feature, as each interface is asked for it."""

import io
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser
from torch.optim.optimizer import register_optimizer_step_post_hook

import slipwarp
from slipwarp.applying import apply
from slipwarp.batching import register_batch
from slipwarp.configuration import PRESETS, models
from slipwarp.data import read_field, read_image, write_field, write_image
from slipwarp.data.stored import FIELD, RECORD
from slipwarp.evaluation import evaluate
from slipwarp.exports import export
from slipwarp.phases import register_series
from slipwarp.weights import config_folders, shipped

from .inputs import PAIRS, PHASES, Inputs
from .label_server import LabelServer, serving
from .measuring import Row, measure_call, measure_command

INTERFACES = ("python", "cli", "bundle", "label")
Ways = dict[str, Callable[[], Row]]
"""For each interface that offers a feature, what measures it."""
_TRAINING_STEPS = 5


@dataclass
class Features:
    """On one size of input. `scratch` takes the outputs, and `stack` ends a server that was started."""

    inputs: Inputs
    scratch: Path
    label_environment: Path | None
    stack: ExitStack

    def __post_init__(self) -> None:
        self.scans, self.out = (self.inputs.scan("inhale"), self.inputs.scan("exhale")), self.scratch / "out"

    def __iter__(self) -> Iterator[tuple[str, Ways]]:
        yield "help", {"cli": partial(_cli, "--help")}
        for model in reversed(models()):
            for preset in PRESETS:
                yield f"register {model} {preset}", self._register(model, preset, False)
        yield "register lung best with report", self._register("lung", "best", True)
        yield "report", {"python": self._report}
        yield "apply to CT", self._on_result(apply, self.scans[1], self.out / "ct.nii.gz")
        yield "apply to labels", self._on_result(apply, self.inputs.labels("exhale"), self.out / "labels.nii.gz")
        yield "apply inverse to CT", self._on_result(apply, self.scans[0], self.out / "ct.nii.gz", inverse=True)
        yield "invert", {"python": lambda: _call(read_field(self.result / FIELD).invert)}
        yield "evaluate", self._on_result(evaluate, **self._truth())
        yield "export", self._on_result(export, self.out / "transform.h5")
        yield f"series of {len(PHASES)} phases", self._many(register_series, "series", self.inputs.phases)
        yield f"batch of {PAIRS} pairs", self._many(register_batch, "batch", self.inputs.pairs)
        for model in reversed(models()):
            yield f"training step {model}", {"python": partial(self._training_step, model)}
            yield f"training run {model}", {"bundle": partial(self._training_run, model)}
        yield "read scan", {"python": partial(_call, read_image, self.scans[0])}
        yield "read field", {"python": lambda: _call(read_field, self.result / FIELD)}
        yield "write scan", {"python": lambda: _call(write_image, read_image(self.scans[0]), self.out / "ct.nii.gz")}
        yield "write field", {"python": lambda: _call(write_field, read_field(self.result / FIELD), self.out / FIELD)}

    def clear(self) -> None:
        """Otherwise a batch or a training run would resume."""
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)

    @cached_property
    def result(self) -> Path:
        slipwarp.register(*self.scans, "lung", "fast").save(self.scratch / "result")
        return self.scratch / "result"

    @cached_property
    def server(self) -> LabelServer:
        assert self.label_environment is not None
        studies = shutil.copytree(self.scans[0].parent, self.scratch / "studies")
        server = self.stack.enter_context(serving(self.label_environment, studies, self.scratch / "server.log"))
        for model in models():
            server.register("inhale", "exhale", model, "fast")  # Loads or compiles the kernels.
        return server

    def _register(self, model: str, preset: str, report: bool) -> Ways:
        def noting(measure: Callable[[], Row]) -> Callable[[], Row]:
            return lambda: (
                measure() | {"registration_s": json.loads((self.out / RECORD).read_bytes())["seconds"]["total"]}
            )

        def through_label() -> Row:
            return measure_call(partial(self.server.register, "inhale", "exhale", model, preset), self.server.pid)[0]

        configs = ["inference", *[preset] * (preset != "best")]
        scans = {"fixed": self.scans[0], "moving": self.scans[1]}
        ways = {
            "python": partial(_call, lambda: slipwarp.register(*self.scans, model, preset).save(self.out, report)),
            "cli": partial(_cli, "register", *self.scans, self.out, model=model, preset=preset, report=report),
            "bundle": partial(_bundle, "inference", model, configs, output_dir=self.out, report=report, **scans),
        }
        label = {"label": through_label} if self.label_environment and not report else {}
        return {interface: noting(measure) for interface, measure in ways.items()} | label

    def _report(self) -> Row:
        result = slipwarp.register(*self.scans, "lung", "fast")
        result.prepare()
        return _call(result.prepare, report=True)

    def _on_result(self, function: Callable[..., Any], *arguments: Path, **options: Any) -> Ways:
        return {
            "python": lambda: _call(function, self.result, *arguments, **options),
            "cli": lambda: _cli(function.__name__, self.result, *arguments, **options),
        }

    def _many(self, function: Callable[..., Any], command: str, source: Path | list[Path]) -> Ways:
        sources = source if isinstance(source, list) else [source]
        return {
            "python": partial(_call, function, source, self.out),
            "cli": partial(_cli, command, *sources, self.out, report=False),
        }

    def _truth(self) -> dict[str, Path]:
        sides = {"fixed": "inhale", "moving": "exhale"}
        points = {f"{side}_points": self.inputs.points(phase) for side, phase in sides.items()}
        return points | {f"{side}_labels": self.inputs.labels(phase) for side, phase in sides.items()}

    def _training(self, model: str) -> dict[str, Any]:
        settings = {"dataset_dir": str(self.inputs.folder), "output_dir": str(self.out), "held_out": 0, "epochs": 1}
        settings |= {"steps_per_epoch": _TRAINING_STEPS, "weights": shipped(f"{model}/model.pt")}
        return settings | ({"stage": "wholebody"} if model == "body" else {})

    def _training_step(self, model: str) -> Row:
        """The median time from one update to the next, with making the sample. The peak is the whole run's."""
        parser = ConfigParser(ConfigParser.load_config_file(config_folders()[model] / "train.json"))
        parser.update(self._training(model))
        clocks: list[tuple[float, float]] = []
        with register_optimizer_step_post_hook(lambda *_: clocks.append((time.perf_counter(), time.process_time()))):
            figures = _call(parser.get_parsed_content("train::trainer").run)
        return figures | dict(
            zip(("seconds", "cpu_seconds"), np.median(np.diff(clocks, axis=0), 0).tolist(), strict=True)
        )

    def _training_run(self, model: str) -> Row:
        return _bundle("training", model, ["train"], **self._training(model))


def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Row:
    with redirect_stdout(io.StringIO()):
        return measure_call(partial(function, *arguments, **options))[0]


def _cli(*words: object, **options: object) -> Row:
    return measure_command([sys.executable, "-m", "slipwarp", *words, *_flags(options)])[0]


def _bundle(run_id: str, model: str, configs: Sequence[str], **options: object) -> Row:
    files = [str(config_folders()[model] / f"{name}.json") for name in configs]
    return measure_command(
        [sys.executable, "-m", "monai.bundle", "run", run_id, *_flags({"config_file": files} | options)]
    )[0]


def _flags(options: dict[str, object]) -> list[str]:
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]
