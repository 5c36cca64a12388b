"""The one training loop, on MONAI's ignite engine."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slipwarp.devices import default_device
from slipwarp.errors import InputError
from slipwarp.kernels.operators import has_bfloat16
from slipwarp.training.batches import Batches
from slipwarp.training.checkpoints import BEST, LAST, VERSION, held, recipe_of, save_checkpoint, weights_of
from slipwarp.training.clock import Clock
from slipwarp.training.logs import logging_to
from slipwarp.training.processes import on_first, pooled, pooled_batch_norm, process_count, rank, say
from slipwarp.training.samples import Sample, Samples
from slipwarp.weights import with_weights

_WARM_UP_STEPS = 50
_KEY_METRICS = {"error_mm": 1, "dice_mean": -1, "correlation": -1}  # With the sign that makes lower better.


class _Terms(nn.Module):
    """The objective over a batch's parts. Only `network` is a child, so only its gradients are exchanged."""

    def __init__(self, network: nn.Module, objective: Callable[..., tuple[dict[str, Tensor], Tensor]]) -> None:
        super().__init__()
        self.network, self.of_part = network, lambda part: objective(network, part)

    def forward(self, parts: list[Sample]) -> tuple[dict[str, Tensor], Tensor]:
        rows, pictures = zip(*map(self.of_part, parts), strict=True)
        return {name: torch.stack([row[name] for row in rows]).mean() for name in rows[0]}, pictures[0]


class RegistrationTrainer(Trainer):
    """Trains with Adam. After each epoch it validates, logs, and saves `last.pt` and, if best so far, `model.pt`.

    If `output_dir` holds a `last.pt`, the run goes on from it exactly as if it had never stopped. After
    `join_processes`, each process takes `batch_size` samples of every step, and the first validates and writes.

    Args:
        objective: takes the network and a batch; gives named terms to add up, and volumes for a picture.
        evaluator: its landmark error picks the best epoch, or else its Dice, or else its correlation.
        anneal: warm the learning rate up, then lower it along a cosine. Otherwise it is constant.
        clip: the most that the gradient's norm may be, or None.
        amp: run convolutions in bfloat16. None does so where the hardware has it.
        weights: a `model.pt` to start from.
        device: by default, the evaluator's, or a GPU if that names none.
        minutes: end the run within this time, if its epochs take longer. The cosine then follows the clock.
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
        device: str | None = None,
        minutes: float | None = None,
    ) -> None:
        for name, count in {"epochs": epochs, "steps_per_epoch": steps_per_epoch, "batch_size": batch_size}.items():
            if not isinstance(count, int) or count < (name != "epochs"):
                raise InputError(f"{name} must be a positive whole number, not {count!r}.")
        check_minutes(minutes)
        place = device or evaluator.state.device or default_device()
        super().__init__(place, epochs, [], epoch_length=steps_per_epoch, decollate=False)
        self.logger.setLevel(logging.CRITICAL)  # Ignite would repeat every error twice before raising it.
        self.network, self.objective, self.samples, self.evaluator = network, objective, samples, evaluator
        self.folder, self.weights = Path(str(output_dir)), weights
        self.batch_size, self.workers, self.clip = batch_size, workers, clip
        self.learning_rate, self.anneal = learning_rate, anneal
        self.bfloat16 = has_bfloat16(self.state.device) if amp is None else amp
        self.best, self.clock, self._time_share = math.inf, Clock(minutes), 0.0
        self.seconds = 0.0  # Up to the last checkpoint.
        self.recipe = recipe_of(network, objective, samples, batch_size * process_count(), weights and Path(weights))
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._end_epoch_if_late)

    def run(self) -> None:  # type: ignore[override]
        device = self.state.device
        self.clock.start(0)
        with held(self.folder, self.weights, [LAST]), pooled_batch_norm(self.network), ExitStack() as stack:
            if self.weights is not None:
                with_weights(self.network, self.weights)
            trained = [parameter for parameter in self.network.to(device).parameters() if parameter.requires_grad]
            self.optimizer = torch.optim.Adam(trained, self.learning_rate, fused=device.type == "cuda" or None)
            if checkpoint := on_first(self._read_checkpoint):
                self._resume(checkpoint)
            if rank() == 0:
                self.log = stack.enter_context(logging_to(self.folder / "logs", self.state.iteration + 1))
            self._time_share = on_first(self.clock.share)
            finished = self.state.iteration >= self._steps() or self._time_share >= 1
            if not finished:  # Started now, the workers read their scans during the first validation.
                steps, pinned = range(self.state.iteration, self._steps()), device.type == "cuda"
                batches = Batches(self.samples, steps, self.batch_size, self.workers, pinned)
                self.data_loader = stack.enter_context(closing(batches))
            if not checkpoint or not on_first((self.folder / BEST).exists):
                self._time_share = on_first(self._validate_and_save)
            if finished or self._time_share >= 1:
                limit = "minutes" if self._time_share >= 1 else "epochs"
                say(f"{self.folder} already holds {self.state.iteration} steps. Raise {limit} to go on.")
                return
            terms = _Terms(self.network, self.objective)
            self._terms = DistributedDataParallel(terms) if process_count() > 1 else terms
            super().run()
            del self._terms

    def _steps(self) -> int:
        return self.state.max_epochs * self.state.epoch_length

    def _iteration(self, engine: Any, batch: Any) -> dict[str, Any]:
        step, device = self.state.iteration, self.state.device
        if self.anneal:
            angle = max(math.pi * step / self._steps(), math.pi * self._time_share)
            share = min(1, step / _WARM_UP_STEPS) * (0.51 + 0.49 * math.cos(angle))
            self.optimizer.param_groups[0]["lr"] = share * self.learning_rate
        self.optimizer.zero_grad()
        self.network.train()
        parts = [{key: value.to(device, non_blocking=True) for key, value in part.items()} for part in batch]
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16):
            terms, picture = self._terms(parts)
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.clip or math.inf)
        # The step's one wait for the GPU. It also gives every process the first one's clock.
        figures = torch.stack([norm, loss, *terms.values()]).detach() / process_count()
        clock = figures.new_full((1,), self.clock.share() if rank() == 0 else 0)
        self._time_share, *values = pooled(torch.cat([clock, figures])).tolist()
        if not math.isfinite(sum(values)):
            raise self._not_finite("The loss or its gradient")
        self.optimizer.step()
        if rank() == 0:
            self.log.numbers("train", dict(zip(("loss", *terms), values[1:], strict=True)), step)
        return {"loss": values[1], "picture": picture}

    def _not_finite(self, what: str) -> InputError:
        return InputError(
            f"{what} is not finite at step {self.state.iteration}. "
            f"Lower learning_rate, or set amp to False, to go on from {self.folder / LAST}."
        )

    def _end_epoch_if_late(self) -> None:
        if self._time_share >= 1:
            self._finish_epoch()

    def _finish_epoch(self) -> None:
        self._time_share = on_first(self._validate_and_save)
        if self._time_share >= 1:
            say("The time is up. Raise minutes to go on.")
            self.terminate()

    def _validate_and_save(self) -> float:
        """Gives the share of the time that is gone afterwards."""
        began, step, weights = self.clock.seconds(), self.state.iteration, weights_of(self.network)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise self._not_finite("A weight")
        self.evaluator.run(self.state.epoch)
        metrics = self.evaluator.state.metrics
        key = next(name for name in _KEY_METRICS if name in metrics)
        if not math.isfinite(score := _KEY_METRICS[key] * metrics[key]):
            raise self._not_finite(f"The validation's {key}")
        self.log.numbers("validation", metrics, step)
        if self.state.output is not None:
            self.log.picture(self.state.output["picture"], step)
        improved, self.best = score < self.best, min(score, self.best)
        self.clock.kept_back = self.clock.seconds() - began
        if (time_share := max(self._time_share, self.clock.share())) >= 1:
            self.clock.use_up()  # Or repeating the command would train on for the seconds that were left over.
        self.seconds = self.clock.seconds()
        state = {"version": VERSION, "network": weights, "optimizer": self.optimizer.state_dict()}
        state |= {"recipe": self.recipe, "step": step, "best": self.best}
        state |= {"seconds": self.seconds, "kept_back": self.clock.kept_back}
        # In this order, a kill between the two only repeats the epoch, and model.pt never stands alone.
        if improved and step > 0:
            save_checkpoint(weights, self.folder / BEST)
        save_checkpoint(state, self.folder / LAST)
        if not (self.folder / BEST).exists():
            save_checkpoint(weights, self.folder / BEST)
        progress = f"step {step} of {self._steps()}, {self.clock.seconds() / 60:.1f} min"
        say(f"{progress}: validation {key} {metrics[key]:.3f}{' (best)' * improved}")
        return time_share

    def _read_checkpoint(self) -> dict[str, Any] | None:
        path = self.folder / LAST
        if not path.exists():
            return None
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.network.load_state_dict(state["network"])
        except Exception as error:
            raise InputError(
                f"Cannot resume from {path}: it is damaged or from another network. Choose another output_dir."
            ) from error
        if state.get("recipe") != self.recipe:
            raise InputError(
                f"Cannot resume from {path}: its run had other data or settings. Choose another output_dir."
            )
        return state

    def _resume(self, state: dict[str, Any]) -> None:
        """The weights reach the other processes through `DistributedDataParallel`."""
        # Only the moments: the learning rate and the choice of kernel are this run's.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        self.state.iteration, self.state.epoch = state["step"], state["step"] // self.state.epoch_length
        self.best, self.seconds, self.clock.kept_back = (
            state["best"],
            state.get("seconds", 0),
            state.get("kept_back", 0),
        )
        self.clock.start(self.seconds)
        say(f"Resuming from step {state['step']} in {self.folder / LAST}.")


def check_minutes(minutes: Any) -> None:
    if minutes is not None and not (isinstance(minutes, int | float) and minutes > 0):
        raise InputError(f"minutes must be a positive number, not {minutes!r}.")
