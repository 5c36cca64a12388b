"""Trains the whole-body network one part at a time, with the rest frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from slipwarp.errors import InputError
from slipwarp.networks import DecompositionNetwork
from slipwarp.training.checkpoints import BEST, held, save_checkpoint, weights_of
from slipwarp.training.processes import on_first, say
from slipwarp.training.trainer import RegistrationTrainer, check_minutes
from slipwarp.weights import with_weights


class StagedTraining:
    """The organ head, then each block in order. A stage has its own folder, and one that is finished is kept.

    `output_dir/model.pt` gets the whole network, with each stage's best weights.

    Args:
        organs, blocks: the arguments of `RegistrationTrainer` for the head, and for every block.
        stage: train only this one, "organs" or a block's name.
        weights: a whole network's `model.pt` to start from.
        minutes: for the whole run. The head may take half, and each block an equal share of what is left.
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
        minutes: float | None = None,
        **shared: Any,
    ) -> None:
        check_minutes(minutes)
        self.minutes = minutes
        self.network, self.folder, self.stage, self.weights = network, Path(str(output_dir)), stage, weights
        self.parts: dict[str, nn.Module] = {"organs": network.organs, **network.blocks}
        self.settings = {name: shared | dict(organs if name == "organs" else blocks) for name in self.parts}
        if stage not in (None, *self.parts):
            raise InputError(f"There is no stage {stage!r}. Choose from {', '.join(self.parts)}.")

    def run(self) -> None:
        names, minutes_left = list(self.parts) if self.stage is None else [self.stage], self.minutes
        shares = [max(1, len(names) - 1) if name == "organs" else 1 for name in names]
        with held(self.folder, self.weights, list(self.parts)):
            self.network.load_state_dict(on_first(self._starting_weights))
            for index, name in enumerate(names):
                say(f"Stage {name}")
                settings: dict[str, Any] = self.settings[name] | {"output_dir": str(self.folder / name)}
                if minutes_left is not None and settings.get("minutes") is None:
                    settings["minutes"] = max(minutes_left, 1e-6) * shares[index] / sum(shares[index:])
                trainer = RegistrationTrainer(self.parts[name], **settings)
                self.network.to(trainer.state.device).eval()
                trainer.run()
                self.network.load_state_dict(on_first(self._keep_best, name))
                if minutes_left is not None:
                    minutes_left -= trainer.seconds / 60

    def _starting_weights(self) -> dict[str, Tensor]:
        if self.weights is not None:
            with_weights(self.network, self.weights)
        names = list(self.parts)
        for index, (name, part) in enumerate(self.parts.items()):
            if (self.folder / name / BEST).exists():
                with_weights(part, self.folder / name / BEST)
            elif self.stage is not None and self.weights is None and index < names.index(self.stage):
                raise InputError(f"Stage {self.stage} builds on {name}. Train that first, or give --weights.")
        return weights_of(self.network)

    def _keep_best(self, name: str) -> dict[str, Tensor]:
        with_weights(self.parts[name], self.folder / name / BEST)
        save_checkpoint(weights := weights_of(self.network), self.folder / BEST)
        return weights
