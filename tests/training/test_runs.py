"""Time limits and faults, on a network of two weights."""

import resource
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from tests.workflows import parsed, python
from torch import nn

from slipwarp import InputError
from slipwarp.training import RegistrationTrainer, StagedTraining, clock
from slipwarp.training.samples import Samples


class Lines(Samples):
    def draw(self, random):
        return {"x": torch.from_numpy(random.rand(random.randint(2, 4), 1)).float()}


class Fit(nn.Module):
    """Calls `before_step`, which may give a factor for the loss."""

    def __init__(self, before_step=None):
        super().__init__()
        self._before_step = before_step or (lambda: None)

    def forward(self, network, batch):
        factor = self._before_step() or 1
        return {"error": factor * (network(batch["x"]) - 3 * batch["x"]).square().mean()}, torch.zeros(3, 2, 2, 2)


class Score:
    def __init__(self, network, before=None):
        self.network, self.before, self.state = network, before or (lambda: None), SimpleNamespace(device="cpu")

    def run(self, epoch):
        self.state.metrics = {"error_mm": (self.before() or 1) * abs(self.network.weight.sum().item() - 3)}


def toy(folder, before_step=None, before_validation=None, width=1, **options):
    torch.manual_seed(0)
    network, options = nn.Linear(1, width), {"epochs": 3, "steps_per_epoch": 4} | options
    return RegistrationTrainer(network, Fit(before_step), Lines(), Score(network, before_validation), folder, **options)


def last(folder):
    return torch.load(folder / "last.pt", weights_only=True)


def from_call(number, action):
    calls = iter(range(1, 10**6))
    return lambda: action() if next(calls) >= number else None


@pytest.fixture
def time(monkeypatch):
    """A clock that only `passes` moves."""
    fake = SimpleNamespace(now=0.0, perf_counter=lambda: fake.now)
    fake.passes = lambda seconds: lambda: setattr(fake, "now", fake.now + seconds)
    monkeypatch.setattr(clock, "time", fake)
    return fake


@pytest.mark.parametrize("steps_per_epoch", [7, 100, 230, 1000])
def test_a_time_limit_anneals_fully_and_saves_the_last_step_in_time(tmp_path, time, steps_per_epoch):
    run = toy(tmp_path, time.passes(1), time.passes(3), epochs=1000, steps_per_epoch=steps_per_epoch, minutes=4)
    run.run()
    assert 236 <= time.now <= 240
    assert last(tmp_path)["step"] == run.state.iteration
    assert run.optimizer.param_groups[0]["lr"] < 0.022 * run.learning_rate


def test_a_run_that_is_out_of_time_goes_on_only_with_more_minutes(tmp_path, time):
    def steps_after(minutes, epochs=100):
        toy(tmp_path, time.passes(1), epochs=epochs, steps_per_epoch=25, minutes=minutes).run()
        return last(tmp_path)["step"]

    assert [steps_after(1), steps_after(1), steps_after(1.5), steps_after(None, epochs=5)] == [60, 60, 90, 125]


def test_a_limit_that_is_not_reached_changes_nothing(tmp_path, time):
    for name, minutes in (("a", None), ("b", 60)):
        toy(tmp_path / name, time.passes(1), minutes=minutes).run()
    assert torch.equal(last(tmp_path / "a")["network"]["weight"], last(tmp_path / "b")["network"]["weight"])


def test_stages_share_the_minutes_and_pass_on_what_they_leave(tmp_path, time):
    network = nn.Module()
    network.organs, network.blocks = nn.Linear(1, 1), nn.ModuleDict({name: nn.Linear(1, 1) for name in "ab"})
    shared = {"objective": Fit(time.passes(1)), "samples": Lines(), "evaluator": Score(network.organs)}
    for organ_epochs, steps in ((100, [60, 30, 30]), (2, [20, 50, 50])):
        folder, organs = tmp_path / str(organ_epochs), {"epochs": organ_epochs}
        StagedTraining(network, organs, {"epochs": 100}, folder, minutes=2, steps_per_epoch=10, **shared).run()
        assert [last(folder / name)["step"] for name in ("organs", "a", "b")] == steps


@pytest.mark.parametrize("option", [{"minutes": 0}, {"minutes": "1h"}, {"batch_size": 0}, {"steps_per_epoch": 2.5}])
def test_counts_that_make_no_sense_are_refused(tmp_path, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        toy(tmp_path, **option)


def test_samples_of_different_shapes_share_a_batch_with_equal_weight(tmp_path):
    run = toy(tmp_path, epochs=1, steps_per_epoch=1, batch_size=6, amp=False)
    samples = [run.samples[index] for index in range(6)]
    expected = sum(run.objective(run.network, sample)[0]["error"].item() for sample in samples) / 6
    run.run()
    assert len({sample["x"].shape for sample in samples}) > 1
    assert run.state.output["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"before_step": 7}, "loss or its gradient is not finite at step 7"),
        ({"before_validation": 3}, "error_mm is not finite at step 8"),
    ],
)
def test_numbers_that_are_not_finite_keep_the_last_good_checkpoint(tmp_path, fault, named):
    toy(tmp_path / "unbroken").run()
    with pytest.raises(InputError, match=named):
        toy(tmp_path / "run", **{key: from_call(call, lambda: float("nan")) for key, call in fault.items()}).run()
    assert last(tmp_path / "run")["step"] == 4
    toy(tmp_path / "run").run()
    assert torch.equal(last(tmp_path / "run")["network"]["weight"], last(tmp_path / "unbroken")["network"]["weight"])


def test_an_update_that_overflows_is_not_saved(tmp_path):
    with pytest.raises(InputError, match="weight is not finite"):
        toy(tmp_path, steps_per_epoch=1, learning_rate=float("inf")).run()
    assert last(tmp_path)["network"]["weight"].isfinite().all()


def test_a_second_run_in_the_folder_is_refused_and_the_first_goes_on(tmp_path):
    def second_run():
        with pytest.raises(InputError, match="another run is training there"):
            toy(tmp_path).run()

    toy(tmp_path, second_run).run()
    assert last(tmp_path)["step"] == 12


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("room", [0, 300, 20_000], ids=["nothing", "part of the log", "part of a checkpoint"])
def test_a_full_disk_is_named_and_keeps_the_checkpoints(tmp_path, capsys, room):
    toy(tmp_path, width=10_000, epochs=1).run()
    before = {path.name: path.read_bytes() for path in tmp_path.glob("*.pt")}
    with pytest.raises(InputError, match="File too large"), files_up_to(room):
        toy(tmp_path, width=10_000).run()
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*.pt")} == before
    toy(tmp_path, width=10_000).run()
    assert last(tmp_path)["step"] == 12


KILLED_WHILE_SAVING = """
import os, pathlib, runpy, sys
toy, write = runpy.run_path(sys.argv[1])["toy"], pathlib.Path.write_bytes
def half(path, content):
    if path.name == "last.pt" and run.state.iteration == 8:
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), 9)
    write(path, content)
pathlib.Path.write_bytes = half
run = toy(sys.argv[2])
run.run()
"""


def test_a_kill_in_the_middle_of_a_checkpoint_loses_only_that_epoch(tmp_path, pytestconfig):
    done = python("-c", KILLED_WHILE_SAVING, __file__, tmp_path / "run", cwd=pytestconfig.rootpath)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert last(tmp_path / "run")["step"] == 4
    for name in ("run", "unbroken"):
        toy(tmp_path / name).run()
    assert torch.equal(last(tmp_path / "run")["network"]["weight"], last(tmp_path / "unbroken")["network"]["weight"])
    assert sorted(path.name for path in (tmp_path / "run").rglob("*.pt")) == ["last.pt", "model.pt"]


def test_bad_input_met_by_a_worker_is_one_line(tmp_path, monkeypatch):
    def unreadable(self, random):
        raise InputError("Cannot read scan.nii.gz: it is cut short.")

    monkeypatch.setattr(Lines, "draw", unreadable)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Only a forked worker gets the patch.
    with pytest.raises(InputError, match=r"^Cannot read scan.nii.gz: it is cut short.$"):
        toy(tmp_path, workers=1).run()


RECIPES_OF_0_1 = {
    "lung": "d30a407b6d3220141642ff531a249a9258c44591ed3a0a835fb029367c329959",
    "organs": "f9efc49962e2de67e1226cc41bd63969f58ae92f3b1affe81916f33d5fb29f6d",
    "thorax": "ec349b54276d933f55b2b1806d516975ceedc0342bd5053e9a423b1984987c50",
}


@pytest.mark.parametrize("part", RECIPES_OF_0_1)
def test_a_checkpoint_of_version_0_1_resumes(cohort, tmp_path, part):
    """If a new option of a component breaks this, list it in `checkpoints._LATER_OPTIONS`."""
    options = {"dataset_dir": str(cohort), "output_dir": str(tmp_path), "epochs": 1, "steps_per_epoch": 2}
    options |= {} if part == "lung" else {"organ_epochs": 1, "organ_steps_per_epoch": 2}
    run = parsed("lung" if part == "lung" else "body", "train", **options).get_parsed_content("train::trainer")
    if part != "lung":
        run = RegistrationTrainer(run.parts[part], output_dir=tmp_path, **run.settings[part])
    optimizer = torch.optim.Adam(run.network.parameters())
    sum(parameter.sum() for parameter in run.network.parameters()).backward()
    optimizer.step()
    state = {"version": 1, "network": run.network.state_dict(), "optimizer": optimizer.state_dict(), "best": 1.0}
    torch.save(state | {"recipe": RECIPES_OF_0_1[part], "step": 2}, tmp_path / "last.pt")
    torch.save(state["network"], tmp_path / "model.pt")
    run.run()
    assert run.state.iteration == 2
    assert all(moments["exp_avg"].allclose(torch.tensor(0.1)) for moments in run.optimizer.state.values())
    assert len(run.optimizer.state) == len(optimizer.state)
