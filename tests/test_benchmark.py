import csv
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from scripts.benchmark import tables
from scripts.benchmark.__main__ import main
from scripts.benchmark.comparison import PEERS
from scripts.benchmark.inputs import write_points
from scripts.benchmark.measuring import measure_call, measure_command
from tests.grids import centred, constant_field, rotation

from slipwarp import InputError
from slipwarp.data import write_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads memory from /proc.")


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def cases(phantom, tmp_path_factory):
    """A shift of (6, -4, 9) mm between two oblique grids."""
    folder, shift = tmp_path_factory.mktemp("cases"), np.array([6.0, -4, 9])
    grids = (centred((66, 52, 60), 5.0, (0, 0, 0), rotation(0, 0, angle)) for angle in (90, 10))
    points = np.random.default_rng(0).uniform(-50, 50, (20, 3))
    entry = {"name": "shifted", "organs": ["lung", "liver"]}
    for side, grid, offset in zip(("fixed", "moving"), grids, (0 * shift, shift), strict=True):
        field = constant_field(-offset, grid)
        write_image(phantom.scan(grid, field), folder / f"{side}.mha")
        write_image(phantom.labels(grid, field), folder / f"{side}_labels.nii")
        write_points(points + offset, folder / f"{side}.csv")
        entry |= {side: f"{side}.mha", f"{side}_labels": f"{side}_labels.nii", f"{side}_points": f"{side}.csv"}
    (folder / "list.json").write_text(json.dumps([entry]))
    return folder / "list.json"


def test_a_peak_is_that_of_the_work_and_not_of_what_came_before():
    held = np.ones(2**26)  # Half a GiB.
    large, small = (measure_call(lambda n=n: np.ones(n).sum())[0]["peak_gib"] for n in (2**26, 1))
    assert large - small == pytest.approx(0.5, abs=0.05)
    figures, printed = measure_command([sys.executable, "-c", "print(len(b'x' * 2**28))"])
    assert figures["peak_gib"] == pytest.approx(0.25, abs=0.05) and printed == f"{2**28}\n" and held.all()


def test_one_run_writes_the_tables_and_the_plot_and_goes_on_past_a_peer_that_is_missing(cases, tmp_path):
    features = "--features", "register lung network", "apply to labels", "help", "write *", "--sizes", "small"
    comparison = "--cases", cases, "--methods", "greedy", "fast", "--peers_python", "/bin/false"
    with pytest.raises(SystemExit, match="1 of 6 runs failed"):
        main(list(map(str, [tmp_path, *features, "--interfaces", "python", *comparison])))
    timed = rows_of(tmp_path / "features.csv")
    assert [row["feature"] for row in timed] == [*features[1:3], "write scan", "write field"]
    assert all(float(row["peak_gib"]) > 0.1 for row in timed) and "registration_s" in timed[0]
    theirs, ours = rows_of(tmp_path / "comparison.csv")
    assert theirs["failure"] and float(ours["tre_before_mm"]) == pytest.approx(133**0.5, abs=0.01)
    assert float(ours["tre_mm"]) < 1.5 and float(ours["dice_liver"]) > 85 and "dice_spleen" not in ours
    assert "| list | greedy | 1 of 1 failed |" in (tmp_path / "comparison.md").read_text()
    assert (tmp_path / "error_against_time.png").read_bytes().startswith(b"\x89PNG")


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(InputError, match="No feature matches 'regster"):
        main([str(tmp_path), "--features", "regster*"])


def test_a_method_that_failed_on_a_case_gets_no_mean():
    rows = [{"list": "a", "method": m, "tre_mm": mm, "peak_gib": mm} for m, mm in (("x", 1), ("x", 3), ("y", 1))]
    first, second = tables.summarised([*rows, {"list": "a", "method": "y", "failure": "crashed"}])
    assert (first["tre_mm"], first["peak_gib"]) == (2, 3) and "tre_mm" not in second


@pytest.mark.skipif("SLIPWARP_PEERS_PYTHON" not in os.environ, reason="It needs the peers, and takes minutes.")
def test_every_peers_field_comes_back_in_our_convention(cases, tmp_path):
    python = Path(os.environ["SLIPWARP_PEERS_PYTHON"])
    main(list(map(str, [tmp_path, "--features", "--cases", cases, "--peers_python", python, "--methods", *PEERS])))
    assert {row["method"]: float(row["tre_mm"]) < 3 for row in rows_of(tmp_path / "comparison.csv")} == dict.fromkeys(
        PEERS, True
    )
