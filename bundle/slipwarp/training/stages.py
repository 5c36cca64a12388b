"""Trains the whole-body network one part at a time, with the rest frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from slipwarp.errors import InputError
from slipwarp.networks import DecompositionNetwork
from slipwarp.training.trainer import BEST, RegistrationTrainer, check_output_dir, save_checkpoint
from slipwarp.weights import with_weights


class StagedTraining:
    """The organ head, then each block in order. A stage has its own folder, and one that is finished is kept.

    `output_dir/model.pt` gets the whole network, with each stage's best weights.

    Args:
        organs, blocks: the arguments of `RegistrationTrainer` for the head, and for every block.
        stage: train only this one, "organs" or a block's name.
        weights: a whole network's `model.pt` to start from.
        shared: further arguments of every stage's trainer.
    """

    def __init__(
        self,
        network: DecompositionNetwork,
        organs: Mapping[str, Any],
        blocks: Mapping[str, Any],
        output_dir: str,
        stage: str | None = None,
        weights: str | None = None,
        **shared: Any,
    ) -> None:
        self.network, self.folder, self.stage, self.weights = network, Path(str(output_dir)), stage, weights
        self.parts: dict[str, nn.Module] = {"organs": network.organs, **network.blocks}
        self.settings = {name: shared | dict(organs if name == "organs" else blocks) for name in self.parts}
        if stage not in (None, *self.parts):
            raise InputError(f"There is no stage {stage!r}. Choose from {', '.join(self.parts)}.")

    def run(self) -> None:
        check_output_dir(self.folder, self.weights, resuming=any((self.folder / name).is_dir() for name in self.parts))
        if self.weights is not None:
            with_weights(self.network, self.weights)
        names = list(self.parts)
        for index, (name, part) in enumerate(self.parts.items()):
            if (self.folder / name / BEST).exists():
                with_weights(part, self.folder / name / BEST)
            elif self.stage is not None and self.weights is None and index < names.index(self.stage):
                raise InputError(f"Stage {self.stage} builds on {name}. Train that first, or give --weights.")
        for name in names if self.stage is None else [self.stage]:
            print(f"Stage {name}", flush=True)
            self.network.to(self.settings[name].get("device", "cpu")).eval()
            RegistrationTrainer(self.parts[name], output_dir=str(self.folder / name), **self.settings[name]).run()
            with_weights(self.parts[name], self.folder / name / BEST)
            save_checkpoint({key: value.cpu() for key, value in self.network.state_dict().items()}, self.folder / BEST)
