import csv

import pytest
import torch
from scipy import stats
from tests.workflows import parsed

import slipwarp
from slipwarp.losses import DiceLoss
from slipwarp.training import OrganObjective
from slipwarp.training.batches import Batches
from slipwarp.training.tables import write_tables
from slipwarp.weights import shipped

SMALL = {"organ_epochs": 1, "organ_steps_per_epoch": 2, "epochs": 1, "steps_per_epoch": 2, "held_out": 1}
STAGES = "organs", "affine", "thorax", "abdomen", "wholebody"


@pytest.fixture
def train(cohort, tmp_path):
    def run(*overlays, **overrides):
        options = SMALL | {"dataset_dir": str(cohort), "output_dir": str(tmp_path), "prediction__spacing_mm": 9}
        parsed("body", "train", *overlays, **options | overrides).get_parsed_content("train::trainer").run()

    return run


def table(path):
    return {row["measure"]: row for row in csv.DictReader(path.read_text().splitlines())}


@pytest.mark.parametrize(("overlays", "preset"), [((), "network"), (("paper", "train_paper"), "paper")])
def test_one_run_trains_every_stage_into_weights_that_inference_loads(train, tmp_path, breath, overlays, preset):
    train(*overlays)
    assert [torch.load(tmp_path / stage / "last.pt")["step"] for stage in STAGES] == [2] * 5
    result = slipwarp.register(breath.fixed, breath.moving, "body", preset, weights=str(tmp_path / "model.pt"))
    assert result.quality["correlation_after"] > result.quality["correlation_before"]


def test_one_stage_trains_alone_and_the_rest_stay_frozen(train, tmp_path):
    train(stage="thorax", weights=shipped("body/model.pt"))
    before, after = torch.load(shipped("body/model.pt")), torch.load(tmp_path / "model.pt")
    trained = torch.load(tmp_path / "thorax/last.pt")["network"]
    assert any(not torch.equal(value, before[f"blocks.thorax.{key}"]) for key, value in trained.items())
    assert all(torch.equal(value, after[key]) for key, value in before.items() if "thorax" not in key)


def test_beside_a_gpu_workers_are_no_forks_and_draw_the_same_samples(cohort, tmp_path, monkeypatch):
    options = SMALL | {"dataset_dir": str(cohort), "output_dir": str(tmp_path), "prediction__spacing_mm": 9}
    samples = parsed("body", "train", **options).get_parsed_content("train::trainer").settings["thorax"]["samples"]
    expected = samples[0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(type(samples), "draw", None)  # A fork would inherit this.
    ((part,),) = Batches(samples, range(1), size=1, workers=1, pinned=False)
    torch.testing.assert_close({key: values[0] for key, values in part.items()}, expected, rtol=0, atol=0.02)


def test_a_stage_whose_predecessors_are_untrained_is_refused(train):
    with pytest.raises(slipwarp.InputError, match="builds on organs"):
        train(stage="abdomen")


def test_a_new_region_needs_only_config(train, tmp_path):
    renal = {"network": {"_target_": "slipwarp.networks.OrganPyramid"}, "maps": ["body", "kidney"], "local": True}
    train(blocks={"renal": renal})
    assert {key.split(".")[1] for key in torch.load(tmp_path / "model.pt") if key.startswith("blocks")} == {"renal"}


@pytest.mark.parametrize(("labelled", "free"), [(False, True), (True, False)])
def test_finding_an_organ_in_the_background_is_free_only_if_the_scan_lacks_its_label(labelled, free):
    logits = torch.tensor([0.0, 30]).view(1, 2, 1, 1, 1).expand(1, 2, 8, 8, 8)
    batch = {"image": logits, "labels": torch.zeros(1, 1, 8, 8, 8).long(), "known": torch.ones(1, 1, 8, 8, 8)}
    terms, _ = OrganObjective()(lambda image: image, batch | {"labelled": torch.tensor([[labelled]])})
    assert (sum(terms.values()) < 1e-6) == free


def test_the_summary_pairs_cases_by_name(tmp_path):
    ours, theirs = {"a": 90.0, "b": 80.0, "c": 85.0, "d": 99.0}, {"c": 70.0, "a": 88.0, "b": 71.0}
    rows, others = ([{"case": case, "dice": value} for case, value in side.items()] for side in (ours, theirs))
    write_tables(rows, tmp_path, others)
    line = table(tmp_path / "summary.csv")["dice"]
    expected = 88.5, 8.103, stats.ttest_1samp([2, 9, 15], 0).pvalue
    assert [float(line[key]) for key in ("mean", "sd", "p_value")] == pytest.approx(expected, rel=1e-3)


def test_evaluation_compares_with_another_runs_table(cohort, tmp_path):
    for name, options in (("affine", {"stop_after": "affine"}), ("ours", {"compare_to": str(tmp_path / "affine")})):
        paths = {"dataset_dir": str(cohort), "output_dir": str(tmp_path / name)}
        parsed("body", "inference", "network", "evaluate", **paths | options).get_parsed_content("evaluating")
    summary = table(tmp_path / "ours/summary.csv")
    assert float(summary["dice_liver"]["mean"]) > float(summary["dice_liver"]["other_mean"])
    assert summary["dice_liver"]["p_value"] and summary["hd95_liver_mm"]["sd"] and summary["dice_liver_before"]


def test_the_blocks_dice_is_zero_for_equal_soft_maps():
    soft = torch.full((1, 1, 4, 4, 4), 0.5)
    assert (DiceLoss(squared=True)(soft, soft), DiceLoss()(soft, soft)) == (0, 0.5)


@pytest.mark.parametrize(
    ("model", "keys"), [("body", ("organs", "block_network", "blocks", "guidance", "coarse")), ("lung", ())]
)
def test_training_and_inference_configs_describe_one_network(model, keys):
    training, inference = parsed(model, "train"), parsed(model, "inference")
    assert all(training[key] == inference[key] for key in ("network_def", "prediction", *keys))
