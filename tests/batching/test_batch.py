import csv
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from tests.workflows import python

import slipwarp
from slipwarp import InputError
from slipwarp.batching import register_batch, run
from slipwarp.commands.batch import batch
from slipwarp.data import read_field, write_image
from slipwarp.geometry import Image
from slipwarp.metrics import landmark_errors_mm
from slipwarp.pipeline import Pipeline
from slipwarp.result import Result
from slipwarp.weights import shipped

QUICK = {"model": "lung", "preset": "refine", "stop_after": "translation"}
QUICK_WORDS = [word for key, value in QUICK.items() for word in (f"--{key}", value)] + ["--noreport"]


@pytest.fixture(scope="module")
def scan(phantom):
    return phantom.scan(7.0)


def shifted(scan, mm):
    return Image(scan.values, scan.grid.moved(np.eye(4) + np.diag([mm], 3)))


@pytest.fixture
def cohort(scan, tmp_path):
    """Lists pairs whose moving scan lies 10 mm further to the left in each."""

    def make(*names):
        write_image(scan, tmp_path / "fixed.nii")
        for index in range(len(names)):
            write_image(shifted(scan, 10 * (index + 1)), tmp_path / f"{index}.nii")
        with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8") as stream:
            rows = ([name, "fixed.nii", f"{index}.nii"] for index, name in enumerate(names))
            csv.writer(stream).writerows([["name", "fixed", "moving"], *rows])
        return tmp_path / "pairs.csv", tmp_path / "out"

    return make


def summary(folder):
    with (folder / "summary.csv").open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def shifts(out, names):
    return [round(float(read_field(out / name / "field.nii.gz").vectors_mm[0].mean())) for name in names]


def resumed(*arguments, **options):
    return [row["resumed"] for row in register_batch(*arguments, **QUICK | options)]


def test_a_pair_gets_the_single_runs_field_and_its_own_scores(breath, breath_files, phantom, tmp_path):
    for side, points in zip(("fixed", "moving"), breath.landmarks(), strict=True):
        np.savetxt(tmp_path / f"{side}.csv", points, delimiter=",")
        write_image(phantom.labels(4.0, breath.truth if side == "fixed" else None), tmp_path / f"{side}.nii")
    entry = {"name": "a", "fixed": breath_files[0], "moving": breath_files[1], "organs": "lung"}
    entry |= {f"{side}_points": tmp_path / f"{side}.csv" for side in ("fixed", "moving")}
    entry |= {f"{side}_labels": tmp_path / f"{side}.nii" for side in ("fixed", "moving")}
    first, again = (register_batch([entry], tmp_path / "out", preset="fast", frame="lps")[0] for _ in range(2))
    single = slipwarp.register(*breath_files, preset="fast")
    assert (read_field(tmp_path / "out/a/field.nii.gz").vectors_mm - single.field.vectors_mm).abs().mean() < 0.03
    assert first["model"] == "lung", "The labels must score the result, and not guide it."
    assert first["tre_mm"] == pytest.approx(landmark_errors_mm(single.field, *breath.landmarks()).mean(), abs=0.03)
    assert first["dice_lung"] > 90
    assert again == pytest.approx(first | {"resumed": True}, abs=1e-3)


def test_bad_pairs_get_a_row_and_the_others_their_results(cohort, tmp_path, capsys):
    pairs, out = cohort("missing", "a", "damaged", "blocked", "b")
    (tmp_path / "0.nii").unlink()
    (tmp_path / "2.nii").write_bytes((tmp_path / "2.nii").read_bytes()[:999])
    out.mkdir()
    (out / "blocked").touch()
    with pytest.raises(InputError, match="3 of 5 pairs did not succeed"):
        batch(str(pairs), str(out), **QUICK)
    rows = summary(out)
    assert [row["status"] for row in rows] == ["error", "ok", "error", "error", "ok"]
    for row, cause in zip(rows, ["line 2 of", "", "2.nii: it is cut short", "is a file", ""], strict=True):
        assert cause in row["message"]
    assert shifts(out, "ab") == [20, 50] and (out / "a/report.html").is_file()
    assert "damaged: error, Cannot use" in capsys.readouterr().out


def test_a_lack_of_memory_or_bad_landmarks_end_only_their_own_pair(cohort, tmp_path, monkeypatch):
    pairs, out = cohort("a", "b")
    pairs.write_text("fixed,moving,fixed_points\nfixed.nii,0.nii\nfixed.nii,1.nii,fixed.nii\n")
    register = Pipeline.__call__

    def short_of_memory(self, fixed, moving):
        if moving.name.endswith("0.nii"):
            raise torch.OutOfMemoryError("none\nleft")
        return register(self, fixed, moving)

    monkeypatch.setattr(Pipeline, "__call__", short_of_memory)
    first, second = register_batch(pairs, out, **QUICK)
    assert (first["status"], first["message"]) == ("error", "OutOfMemoryError: none left")
    assert second["status"] == "unscored" and "needs both" in second["message"] and shifts(out, ["fixed-1"]) == [20]


def test_names_stay_text_and_inside_the_output_folder(cohort, tmp_path):
    names = ["../up", str(tmp_path / "absolute"), "..", "=1+1", "Summary.csv", "Zoë"]
    pairs, out = cohort(*names)
    before = set(tmp_path.iterdir())
    register_batch(pairs, out, **QUICK)
    rows = summary(out)
    assert set(tmp_path.iterdir()) - before == {out}
    assert [row["case"] for row in rows] == [*names[:3], "'=1+1", *names[4:]]
    assert shifts(out, [row["folder"].removeprefix("'") for row in rows]) == [10, 20, 30, 40, 50, 60]


def test_only_results_of_the_same_inputs_and_settings_are_kept(cohort, scan, tmp_path):
    pairs, out = cohort("a", "b")
    assert resumed(pairs, out) == [False, False]
    os.utime(tmp_path / "0.nii")
    before = (tmp_path / "1.nii").stat()
    write_image(shifted(scan, 40), tmp_path / "1.nii")
    os.utime(tmp_path / "1.nii", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resumed(pairs, out) == [True, False] and shifts(out, "ab") == [10, 40]
    (out / "a/warped.nii.gz").unlink()
    assert resumed(pairs, out) == [False, True]
    slipwarp.register(scan, scan, **QUICK).save(out / "b")
    assert resumed(pairs, out) == [True, False]
    (tmp_path / "mine.yaml").write_text("coarse::spacing_mm: 13\n")
    assert resumed(pairs, out, overlays=tmp_path / "mine.yaml") == [False, False]
    (tmp_path / "0.nii").unlink()
    row, _ = register_batch(pairs, out, **QUICK, overlays=tmp_path / "mine.yaml")
    assert row["folder"] is None and "is from an earlier run" in row["message"]


def test_other_weights_or_voxels_under_the_same_name_are_noticed(scan, tmp_path):
    weights = shutil.copy(shipped("lung/model.pt"), tmp_path)
    write_image(scan, tmp_path / "scan.mhd")
    arguments, options = ([[tmp_path / "scan.mhd"] * 2], tmp_path / "out"), {"preset": "fast", "weights": weights}
    assert resumed(*arguments, **options) + resumed(*arguments, **options) == [False, True]
    torch.save({key: 2 * value for key, value in torch.load(weights).items()}, weights)
    assert resumed(*arguments, **options) == [False]
    header = (tmp_path / "scan.mhd").read_bytes()
    write_image(Image(scan.values + 1, scan.grid), tmp_path / "scan.mhd")
    assert (tmp_path / "scan.mhd").read_bytes() == header and resumed(*arguments, **options) == [False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"presett": "fast"}, "Did you mean 'preset'"),
        ({"initial": "a.tfm"}, "as a column"),
        ({"report": "nah"}, "true or"),
    ],
)
def test_a_mistyped_option_is_refused_before_any_work(cohort, options, cause):
    pairs, out = cohort("a")
    with pytest.raises(InputError, match=cause):
        batch(str(pairs), str(out), **options)
    assert not out.exists()


def test_no_pairs_input_is_overwritten_by_anothers_result(tmp_path):
    pairs = [{"name": "a", "fixed": "x", "moving": "y"}, {"fixed": "x", "moving": tmp_path / "a/warped.nii.gz"}]
    with pytest.raises(InputError, match="case a would overwrite"):
        register_batch(pairs, tmp_path)


def test_a_pair_is_computed_while_the_next_is_read_and_the_last_is_written(cohort, monkeypatch):
    meeting = threading.Barrier(3, timeout=60)

    def meet(owner, name, applies):
        original = getattr(owner, name)

        def waiting(*arguments, **options):
            if applies(*arguments):
                meeting.wait()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, waiting)

    meet(Result, "save", lambda result, folder, report: folder.name == "a")
    meet(Pipeline, "__call__", lambda pipeline, fixed, moving: moving.name.endswith("1.nii"))
    meet(run, "read_image", lambda path, *_: path.name == "2.nii")
    assert [row["status"] for row in register_batch(*cohort(*"abc"), **QUICK)] == ["ok"] * 3


def test_ten_pairs_load_the_model_once_and_hold_no_more_than_three_pairs_voxels(cohort, monkeypatch):
    scans, held, built = [], [], []
    read, build = run.read_image, run.build_pipeline

    def watched(*arguments):
        image = read(*arguments)
        scans.append(weakref.ref(image.values))
        held.append(sum(scan() is not None for scan in scans))
        return image

    monkeypatch.setattr(run, "read_image", watched)
    monkeypatch.setattr(run, "build_pipeline", lambda *arguments: built.append(1) or build(*arguments))
    gc.disable()  # Scans must not wait for the collector, which counts objects and not bytes.
    try:
        register_batch(*cohort(*"abcdefghij"), **QUICK)
    finally:
        gc.enable()
    assert len(built) == 1 and len(held) == 20 and max(held) <= 6


def test_torchrun_shares_what_a_killed_run_left_between_two_processes(cohort, tmp_path):
    names = "abcdefgh"
    pairs, out = cohort(*names)
    command = ["-m", "slipwarp", "batch", pairs, out, *QUICK_WORDS]
    (tmp_path / "3.nii").rename(tmp_path / "aside.nii")
    os.mkfifo(tmp_path / "3.nii")  # Reading it never ends, so the run cannot finish before it is killed.
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as killed:
        first = killed.stdout.readline()
        killed.kill()
    assert first.startswith("a: ok") and killed.returncode == -signal.SIGKILL and not (out / "summary.csv").exists()
    (tmp_path / "aside.nii").replace(tmp_path / "3.nii")
    (tmp_path / "7.nii").unlink()
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    logs = "--log-dir", tmp_path / "logs", "--redirects=1"
    done = python("-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, *logs, *command, timeout=600)
    assert done.returncode == 1 and "1 of 8 pairs did not succeed" in done.stderr
    shares = [
        [line[0] for line in path.read_text().splitlines() if line[1] == ":"]
        for path in tmp_path.glob("logs/**/stdout.log")
    ]
    assert len(shares) == 2 and all(shares) and sorted(shares[0] + shares[1]) == list(names)
    rows = summary(out)
    assert [(row["case"], row["status"]) for row in rows] == [*((name, "ok") for name in names[:7]), ("h", "error")]
    assert (rows[0]["resumed"], rows[6]["resumed"]) == ("True", "False")
    assert shifts(out, names[:7]) == list(range(10, 80, 10))
    assert not list(out.glob("*/.*")) and json.loads((out / "g/result.json").read_text())["failure"] is None
