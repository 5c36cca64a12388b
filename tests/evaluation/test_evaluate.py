import csv
import json
import runpy
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from tests.grids import OBLIQUE, SHIFT, WIDE, constant_field, field_of, image_of, restored, rotation, waves
from tests.results import command, stored_result

from slipwarp.data import read_image, write_field, write_image
from slipwarp.data.labels import ORGANS
from slipwarp.errors import InputError
from slipwarp.evaluation import evaluate, structure_figures
from slipwarp.geometry import Field, Grid, Image
from slipwarp.kernels import blur
from slipwarp.metrics.pleura import slip_at_pleura

POINTS = "--fixed_points", "fixed.csv", "--moving_points", "moving.csv"
GRID = Grid.regular((20, 20, 20), (1, 1, 2.5))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored_result(Path("shift"), constant_field(SHIFT, OBLIQUE), WIDE)
    Path("fixed.csv").write_text("r,a,s\n-10,-20,30\n")
    Path("moving.csv").write_text("x,y,z\n13,15,37\n")


def figures(*words):
    command("evaluate", *words, "--output", "figures.json")
    return json.loads(Path("figures.json").read_text())


def test_tools_are_compared_side_by_side_and_a_sign_fault_doubles_the_error(capsys):
    write_field(constant_field(np.negative(SHIFT), OBLIQUE), "=negated.nii")
    command("evaluate", "shift", "=negated.nii", *POINTS, "--output", "table.csv")
    ours, theirs = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert (ours["result"], theirs["result"]) == ("shift", "'=negated.nii")
    found = [float(cell) for cell in (ours["tre_before_mm"], ours["tre_mm"], theirs["tre_mm"])]
    assert found == pytest.approx([9.11, 0, 18.22], abs=0.005)
    assert ["tre_mm", "0.000", "18.221"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("scales", "volume", "folding"), [((1.1,) * 3, 1.331, 0), ((0.9,) * 3, 0.729, 0), ((1, -1, 1), -1, 100)]
)
def test_the_jacobian_is_moving_volume_over_fixed(scales, volume, folding):
    write_field(Field.from_affine(np.diag([*scales, 1]), WIDE), "field.nii")
    found = figures("field.nii")["field.nii"]
    assert [found[f"jacobian_{name}"] for name in ("p1", "median", "p99")] == pytest.approx([volume] * 3, abs=1e-3)
    assert found["folding_pct"] == folding and found["round_trip_max_mm"] < 0.01


def test_inverse_consistency_is_what_the_way_back_misses():
    stored_result(Path("back"), constant_field((-3, 5, -5), WIDE), OBLIQUE)
    found = figures("shift", "--backward", "back")["shift"]
    assert (found["inverse_consistency_mean_mm"], found["inverse_consistency_max_mm"]) == pytest.approx((2, 2))


def test_the_round_trip_shows_a_fold():
    folded = field_of(lambda p: -2 * np.maximum(p - 10, 0) * [1, 0, 0], GRID)
    assert evaluate(folded).figures["round_trip_max_mm"] == pytest.approx(18, abs=0.01)


def test_distances_are_monais():
    def ball(centre, radius):
        return image_of(lambda p: 1.0 * (np.linalg.norm((p - centre) * [1, 1.3, 0.6], axis=-1) < radius), GRID)

    a, b = ball((9, 9, 20), 7), ball((13, 8, 26), 8)
    found = structure_figures(constant_field(0.0, GRID), a, restored(b, ((2, 0, 1), (True, False, True), True)))["1"]
    masks, spacing = [mask.values[None, None] for mask in (a, b)], GRID.spacing_mm.tolist()
    assert found["hd95_mm"] == pytest.approx(
        compute_hausdorff_distance(*masks, True, percentile=95, spacing=spacing).item()
    )
    assert found["msd_mm"] == pytest.approx(
        compute_average_surface_distance(*masks, True, True, spacing=spacing).item()
    )


def boxes(first, second, offset=0):
    values = torch.zeros(GRID.shape, dtype=torch.int16)
    values[2:8, 2:8, 4 + offset : 14 + offset], values[10:16, 10:16, 4:14] = first, second
    return Image(values, GRID)


def test_structures_are_matched_by_value_by_the_names_in_headers_or_by_file_name():
    still = constant_field(0.0, GRID)

    def dice(*sources, **options):
        return {name: own["dice"] for name, own in structure_figures(still, *sources, **options).items()}

    assert dice(boxes(1000, 3), boxes(1000, 4, 2)) == {"1000": 80}
    assert dice(boxes(1, 3), boxes(1, 4, 2), label_values={"gtv": 1, "node": [3, 4]}) == {"gtv": 80, "node": 100}
    for name, values, offset in (("a", (7, 10), 0), ("b", (10, 13), 2)):
        write_image(boxes(*values, offset), f"{name}.nii")
        image = nib.load(f"{name}.nii")
        table = '<CaretExtension><Label Key="{}">pancreas</Label><Label Key="{}">lung</Label></CaretExtension>'
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, table.format(*values).encode()))
        nib.save(image, f"{name}.nii.gz")
        Path(name).mkdir()
        write_image(boxes(1, 0, offset), f"{name}/gtv.nii")
        write_image(boxes(1, 1, offset), f"{name}/ptv.nii")
    assert dice("a.nii.gz", "b.nii.gz") == {"pancreas": 80, "lung": 100}
    assert dice("a", "b") == {"gtv": 80, "ptv": 90}


def test_a_structure_that_lands_outside_has_no_distances_and_so_no_mean_has():
    found = evaluate(constant_field((9, 0, 0), GRID), fixed_labels=boxes(1, 2), moving_labels=boxes(1, 2)).figures
    assert found["dice_before"] == 100 and found["dice_1"] == 0
    assert "hd95_2_mm" in found and not {"hd95_1_mm", "hd95_mean_mm", "msd_mean_mm"} & found.keys()


def test_slip_is_the_jump_along_the_wall_and_smooth_motion_has_none(breath):
    grid, lungs = breath.lungs.grid, breath.lungs
    turned = Grid.regular((1, 1, 1), (1.1, 0.9, 1), (5, 6, 7), rotation(5, 10, 15)).affine
    assert slip_at_pleura(Field.from_affine(turned, grid), lungs).slip_mm.max() < 0.01
    tube = image_of(lambda p: 1.0 * (np.hypot(p[..., 0], p[..., 1]) < 80), grid)
    sliding = Field(tube.values * torch.tensor([0, 0, 8.0]).view(3, 1, 1, 1), grid)
    assert slip_at_pleura(sliding, tube).figures() == pytest.approx(
        {"slip_mean_mm": 8, "slip_p95_mm": 8, "slip_gap_mm": 0}, abs=0.1
    )
    shown = slip_at_pleura(sliding, tube).image(grid).values
    assert shown.max() == pytest.approx(8, abs=0.1) and not shown[grid.coordinates_mm()[:2].norm(dim=0) < 60].any()
    true, smoothed = (
        evaluate(Field(v, grid), fixed=breath.fixed).figures
        for v in (breath.truth.vectors_mm, blur(breath.truth.vectors_mm, 3.0))
    )
    assert true["slip_mean_mm"] > 4 * smoothed["slip_mean_mm"] and true["slip_mean_mm"] > 5


def test_a_ct_with_1024_added_gives_the_same_figures(breath):
    scans = (Image(breath.fixed.values.round() + offset, breath.fixed.grid) for offset in (0, 1024))
    plain, offset = (evaluate(breath.truth, fixed=scan).figures for scan in scans)
    assert offset == pytest.approx(plain) and offset["slip_mean_mm"] > 5


def test_a_result_finds_its_fixed_scan_and_lends_it_to_the_fields_beside_it(breath, breath_files):
    stored_result(Path("truth"), breath.truth, breath.moving.grid, "it is wrong", fixed={"path": str(breath_files[0])})
    found = figures("truth", "truth/field.nii.gz")
    assert found["truth"]["slip_mean_mm"] == found["truth/field.nii.gz"]["slip_mean_mm"] > 5


@pytest.mark.parametrize(
    ("moving", "words", "cause"),
    [
        ("x,y,z\n13,15,37\n1,2,3\n", POINTS, "fixed.csv has 1 points and moving.csv has 2"),
        ("x,y,z\n13,15,370\n", POINTS, "moving.csv: .*point 1 of 1 lies outside the moving scan"),
        ("", POINTS[:2], "Give both --fixed_points and --moving_points"),
        ("", ("--fixed_point", "fixed.csv"), "no option --fixed_point"),
        ("", ("--backward", "shift"), "no registration of the swapped scans"),
        ("", ("--output", "shift/result.json"), "one of the inputs"),
        ("", ("--fixed_labels", "wide.nii", "--moving_labels", "oblique.nii"), "Swap the two"),
        ("", ("--fixed_labels", "oblique.nii", "--moving_labels", "wide.nii"), "no structure in common"),
    ],
)
def test_a_mistake_gets_one_line(moving, words, cause):
    Path("moving.csv").write_text(moving)
    for name, value, grid in (("wide.nii", 1, WIDE), ("oblique.nii", 2, OBLIQUE)):
        write_image(Image(torch.full(grid.shape, value), grid), name)
    with pytest.raises(InputError, match=rf"^.*{cause}.*$"):
        command("evaluate", "shift", *words)


def test_named_points_in_another_order_are_refused():
    Path("fixed.csv").write_text("name,x,y,z\na,10,20,30\nb,11,20,30\n")
    Path("moving.csv").write_text("name,x,y,z\nb,14,15,37\na,13,15,37\n")
    with pytest.raises(InputError, match=r"Point 1 is 'a' in fixed\.csv and 'b' in moving\.csv"):
        evaluate("shift", fixed_points="fixed.csv", moving_points="moving.csv")


def test_a_point_that_slicers_table_calls_undefined_is_left_out():
    header = "label,l,p,s,defined,selected,visible,locked,description\n"
    Path("fixed.csv").write_text(f"{header}a,10,20,30,1,1,1,0,\nb,11,20,30,0,1,1,0,\n")
    Path("moving.csv").write_text(f"{header}a,13,15,37,1,1,1,0,\nb,18,15,37,1,1,1,0,\n")
    found = figures("shift", *POINTS)["shift"]
    assert (found["landmarks"], found["tre_max_mm"]) == pytest.approx((1, 0), abs=1e-4)


def test_indices_also_get_the_error_snapped_to_voxels():
    stored_result(Path("near"), constant_field((0.4, 0, 2), GRID), GRID)
    Path("fixed.csv").write_text("6 6 3\n")
    Path("moving.csv").write_text("6 6 4\n")
    found = figures("near", *POINTS, "--frame", "index1")["near"]
    assert (found["tre_mm"], found["tre_snapped_mm"]) == pytest.approx((np.hypot(0.4, 0.5), 0))


@pytest.mark.parametrize(("cases", "index"), [("lung.json", 0), ("intra.json", 0)])
def test_the_figures_agree_with_the_independent_scorer(real_data, cases, index):
    score = runpy.run_path(str(real_data.parent / "referee" / "score.py"))["score"]
    case = json.loads((real_data / cases).read_text())[index]
    write_field(field_of(lambda p: 5.5 * waves(p), read_image(real_data / case["fixed"]).grid), "field.nii")
    expected = score(case, real_data, Path("field.nii"))
    files = {key: real_data / value for key, value in case.items() if key.startswith(("fixed", "moving"))}
    found = evaluate(
        "field.nii", organs=case.get("organs", ORGANS) if "fixed_labels" in case else None, **files
    ).figures
    for key in expected.keys() - {"dice_lung_air", "dice_ribs", "dice_bone"}:
        tolerance = 0.03 * expected[key] if key.endswith("pct") else 0.001
        assert found[key] == pytest.approx(expected[key], abs=tolerance), key


def test_the_figures_of_a_results_bare_field_do_not_replace_its_record():
    with pytest.raises(InputError, match="one of the inputs"):
        command("evaluate", "shift/field.nii.gz", "--output", "shift/result.json")
