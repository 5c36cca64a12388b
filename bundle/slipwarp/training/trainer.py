"""The one training loop, on MONAI's ignite engine."""

import hashlib
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, Trainer
from torch import nn
from torch.utils.data import DataLoader

from slipwarp.data.outputs import check_writable, staged
from slipwarp.describing import described
from slipwarp.errors import InputError
from slipwarp.kernels.operators import has_bfloat16
from slipwarp.training.samples import Sample, Samples
from slipwarp.weights import shipped, with_weights

BEST, LAST = "model.pt", "last.pt"
_CHECKPOINT_VERSION = 1
_WARM_UP_STEPS = 50
_KEY_METRICS = {"error_mm": 1, "dice_mean": -1, "correlation": -1}  # With the sign that makes lower better.


class RegistrationTrainer(Trainer):
    """Trains with Adam. After each epoch it validates, logs, and saves `last.pt` and, if best so far, `model.pt`.

    If `output_dir` holds a `last.pt`, the run goes on from it exactly as if it had never stopped.

    Args:
        objective: takes the network and a batch; gives named terms to add up, and volumes for a picture.
        evaluator: its landmark error picks the best epoch, or else its Dice, or else its correlation.
        anneal: warm the learning rate up, then lower it along a cosine. Otherwise it is constant.
        clip: the most that the gradient's norm may be, or None.
        amp: run convolutions in bfloat16. None does so where the hardware has it.
        weights: a `model.pt` to start from.
    """

    def __init__(
        self,
        network: nn.Module,
        objective: nn.Module,
        samples: Samples,
        evaluator: Evaluator,
        output_dir: str,
        epochs: int,
        steps_per_epoch: int = 100,
        batch_size: int = 1,
        learning_rate: float = 1e-3,
        anneal: bool = True,
        clip: float | None = 1.0,
        amp: bool | None = None,
        weights: str | None = None,
        workers: int = 0,
        device: str = "cpu",
    ) -> None:
        super().__init__(device, epochs, [], epoch_length=steps_per_epoch, decollate=False)
        self.network, self.objective, self.samples, self.evaluator = network, objective, samples, evaluator
        self.folder, self.weights = Path(str(output_dir)), weights
        self.batch_size, self.workers, self.clip = batch_size, workers, clip
        self.learning_rate, self.anneal = learning_rate, anneal
        self.bfloat16 = has_bfloat16(self.state.device) if amp is None else amp
        self.best = math.inf
        recipe = described([network, objective, samples, batch_size, weights and Path(weights)])
        self.recipe = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)

    def run(self) -> None:  # type: ignore[override]
        from torch.utils.tensorboard import SummaryWriter

        resuming = (self.folder / LAST).exists()
        check_output_dir(self.folder, self.weights, resuming)
        if self.weights is not None:
            with_weights(self.network, self.weights)
        self.network.to(self.state.device)
        self.optimizer = torch.optim.Adam([p for p in self.network.parameters() if p.requires_grad], self.learning_rate)
        if resuming:
            self._resume()
        self._began = time.perf_counter()
        with SummaryWriter(str(self.folder / "logs"), purge_step=self.state.iteration + 1) as self.log:
            if not resuming or not (self.folder / BEST).exists():
                self._finish_epoch()
            if self.state.epoch >= self.state.max_epochs:
                print(f"{self.folder} already holds {self.state.epoch} epochs. Raise epochs to go on.")
                return
            # Passing its own generator keeps the loader from drawing on the global one.
            indices = range(self.state.iteration * self.batch_size, self._steps() * self.batch_size)
            loader = DataLoader(
                self.samples, self.batch_size, sampler=indices, num_workers=self.workers, generator=torch.Generator()
            )
            self.data_loader = iter(loader)
            super().run()

    def _steps(self) -> int:
        return self.state.max_epochs * self.state.epoch_length

    def _iteration(self, engine: Any, batch: Sample) -> dict[str, Any]:
        step, device = self.state.iteration, self.state.device
        if self.anneal:
            share = min(1, step / _WARM_UP_STEPS) * (0.51 + 0.49 * math.cos(math.pi * step / self._steps()))
            self.optimizer.param_groups[0]["lr"] = share * self.learning_rate
        self.optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16):
            terms, picture = self.objective(
                self.network.train(), {key: value.to(device) for key, value in batch.items()}
            )
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.clip or math.inf)
        if not torch.isfinite(loss + norm):
            raise InputError(
                f"The loss or its gradient is not finite at step {step}. "
                f"Lower learning_rate, or set amp to False, to go on from {self.folder / LAST}."
            )
        self.optimizer.step()
        for name, value in {"loss": loss, **terms}.items():
            self.log.add_scalar(f"train/{name}", value.item(), step)
        return {"loss": loss.item(), "picture": picture}

    def _finish_epoch(self) -> None:
        self.evaluator.run(self.state.epoch)
        metrics, step = self.evaluator.state.metrics, self.state.iteration
        key = next(name for name in _KEY_METRICS if name in metrics)
        for name, value in metrics.items():
            self.log.add_scalar(f"validation/{name}", value, step)
        if self.state.output is not None:
            volumes = self.state.output["picture"].float().cpu()
            coronal = torch.cat(volumes[:, :, volumes.shape[2] // 2].flip(1).unbind(), dim=1)
            self.log.add_image("input, output, target", (coronal[None].clamp(-1, 0.5) + 1) / 1.5, step)
        score = _KEY_METRICS[key] * metrics[key]
        improved, self.best = score < self.best, min(score, self.best)
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        state = {"version": _CHECKPOINT_VERSION, "network": weights, "optimizer": self.optimizer.state_dict()}
        # In this order, a kill between the two only repeats the epoch, and model.pt never stands alone.
        if improved and step > 0:
            save_checkpoint(weights, self.folder / BEST)
        save_checkpoint(state | {"recipe": self.recipe, "step": step, "best": self.best}, self.folder / LAST)
        if step == 0:
            save_checkpoint(weights, self.folder / BEST)
        progress = f"step {step} of {self._steps()}, {(time.perf_counter() - self._began) / 60:.1f} min"
        print(
            f"{progress}: validation {key} {metrics[key]:.3f}{' (best)' * improved}",
            flush=True,
        )

    def _resume(self) -> None:
        path = self.folder / LAST
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
        except Exception as error:
            raise InputError(
                f"Cannot resume from {path}: it is damaged or from another network. Choose another output_dir."
            ) from error
        if state.get("recipe") != self.recipe:
            raise InputError(
                f"Cannot resume from {path}: its run had other data or settings. Choose another output_dir."
            )
        if state["step"] % self.state.epoch_length:
            raise InputError(f"Cannot resume from {path}: steps_per_epoch must divide its {state['step']} steps.")
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        self.state.iteration, self.state.epoch, self.best = (
            state["step"],
            state["step"] // self.state.epoch_length,
            state["best"],
        )
        print(f"Resuming from step {state['step']} in {path}.")


def check_output_dir(folder: Path, weights: str | None, resuming: bool) -> None:
    if folder.resolve().is_relative_to(shipped("")):
        raise InputError(f"Cannot train into {folder}: it holds the shipped weights. Choose another output_dir.")
    check_writable(folder, [BEST, LAST], [] if weights is None else [Path(weights)])
    if not resuming and (folder / BEST).exists():
        raise InputError(f"Cannot train into {folder}: it holds another run's {BEST}. Choose another output_dir.")


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    with staged(path.parent, [path.name]) as scratch, (scratch / path.name).open("wb") as stream:
        torch.save(content, stream)
