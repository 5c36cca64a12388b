import csv
import pickle
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tests.workflows import bundle, configs

from slipwarp import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.training.cases import central_slices
from slipwarp.training.trainer import RegistrationTrainer
from slipwarp.weights import shipped


def weights(path):
    state = torch.load(path, weights_only=True)
    return torch.cat([tensor.flatten() for tensor in state.get("network", state).values()])


def test_with_no_dataset_the_command_trains_on_phantoms_and_the_error_falls(tmp_path):
    done = bundle("training", configs("lung", "train"), "--epochs", 1, "--steps_per_epoch", 200, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    log = EventAccumulator(str(tmp_path / "out/lung_training/logs")).Reload()
    before, after = (event.value for event in log.Scalars("validation/error_mm"))
    assert after < 0.95 * before
    assert len(log.Scalars("train/loss")) == 200 and log.Tags()["images"]


def test_a_run_killed_in_an_epoch_resumes_to_the_same_weights(trainer, tmp_path, monkeypatch):
    trainer(folder="unbroken").run()
    step = RegistrationTrainer._iteration

    def killed_at_step_4(self, engine, batch):
        if self.state.iteration == 4:
            raise KeyboardInterrupt
        return step(self, engine, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RegistrationTrainer, "_iteration", killed_at_step_4)
        trainer().run()
    assert not torch.equal(weights(tmp_path / "run/last.pt"), weights(tmp_path / "unbroken/last.pt"))
    trainer().run()
    for name in ("last.pt", "model.pt"):
        assert torch.equal(weights(tmp_path / "run" / name), weights(tmp_path / "unbroken" / name))


def test_fine_tuning_starts_from_the_shipped_weights_and_cannot_overwrite_them(trainer, tmp_path):
    trainer(weights=shipped("lung/model.pt"), epochs=1).run()
    assert 0 < (weights(tmp_path / "run/last.pt") - weights(shipped("lung/model.pt"))).abs().max() < 1e-3
    with pytest.raises(InputError, match="shipped weights"):
        trainer(output_dir=shipped("lung")).run()


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(trainer, tmp_path):
    with pytest.raises(InputError, match="not finite at step 1"):
        trainer(objective__truth_weight=float("nan")).run()
    assert weights(tmp_path / "run/last.pt").isfinite().all()


@pytest.mark.parametrize(
    "overlay", [(), ("train_total_variation",), ("train_diffusion",), ("train_diffusion", "voxelmorph")]
)
def test_the_papers_recipe_and_its_baselines_train_on_real_phase_pairs_without_truth(trainer, overlay, tmp_path):
    run = trainer("train_paper", *overlay, epochs=1, batch_size=2)
    before = [parameter.clone() for parameter in run.network.parameters()]
    run.run()
    assert not run.samples[0]["truth_weight"].any()
    assert run.optimizer.param_groups[0]["lr"] == 1e-4
    assert not any(torch.equal(old, new.cpu()) for old, new in zip(before, run.network.parameters(), strict=True))


def test_central_slices_follow_the_scans_width():
    scan = Image(torch.arange(10.0).expand(4, 4, 10), Grid.regular((4, 4, 10)))
    assert central_slices(scan, {"4": 6, "8": 2}).values[:, 0, 0].tolist() == [2, 3, 4, 5, 6, 7]


def test_evaluation_writes_each_case_and_the_mean_and_keeps_names_as_text(cohort, tmp_path):
    shutil.copytree(cohort, tmp_path / "data")
    (tmp_path / "data/phantom1").rename(tmp_path / "data/=1+1")
    arguments = "--dataset_dir", tmp_path / "data", "--output_dir", tmp_path
    done = bundle("evaluating", configs("lung", "inference", "network", "evaluate"), *arguments)
    assert done.returncode == 0, done.stderr
    cases, summary = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines())) for name in ("cases.csv", "summary.csv")
    )
    errors = [float(row["error_mm"]) for row in cases]
    assert len(errors) == 3 and max(errors) < 1 < min(float(row["error_before_mm"]) for row in cases)
    means = {row["measure"]: float(row["mean"]) for row in summary}
    assert means["error_mm"] == pytest.approx(sum(errors) / 3, abs=1e-3)
    assert {"error_snapped_mm", "folding_pct", "seconds"} <= means.keys()
    assert sum(row["case"].startswith("'=1+1") for row in cases) == 1


def test_a_folder_from_a_run_with_other_settings_is_not_resumed(trainer):
    trainer(epochs=1).run()
    for change in ({"held_out": ["phantom1"]}, {"regulariser__terms__discontinuity__weight": 1}):
        with pytest.raises(InputError, match="other data or settings"):
            trainer(**change).run()


def test_samples_survive_being_sent_to_a_spawned_worker(trainer):
    samples = trainer().samples
    assert torch.equal(samples[0]["image"], pickle.loads(pickle.dumps(samples))[0]["image"])
