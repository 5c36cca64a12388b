"""What a report says, when it is written, and what it must never hold."""

import base64
import html
import io
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch

import slipwarp
from slipwarp import InputError
from slipwarp.commands.register import register
from slipwarp.commands.report import report
from slipwarp.data import write_image
from slipwarp.data.stored import FILES
from slipwarp.geometry import Field, Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.report import later, render, write_report
from slipwarp.report.planes import PIXELS, planes_through


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def rows(folder):
    """Of the TG-132 table: (measure, subject) -> (result, status)."""
    table, found, measure = page(folder).split('id="tolerances"')[1].split("</table>")[0], {}, ""
    for row in re.findall(r"<tr class.*?</tr>", table, re.DOTALL):
        name, subject, result, _, status = (
            html.unescape(re.sub("<.*?>", "", cell)) for cell in re.findall(r"<t[hd].*?>(.*?)</t[hd]>", row)
        )
        measure = name or measure
        found[measure.split()[0], subject] = result, status
    return found


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    result.save(folder := tmp_path_factory.mktemp("Jane Doe"), report=True)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "out")


def test_a_report_names_no_file_folder_series_or_weights(result, tmp_path):
    source = {"path": "/scans/Doe_Jane/a.nii", "series": "SERIES 7", "series_uid": "1.2.826.0.1.99"}
    fixed, moving = (replace(scan, name="Doe_Jane.nii", source=source) for scan in (result.fixed, result.moving))
    settings = result.settings | {"weights": "Doe_Jane.pt"}
    replace(result, fixed=fixed, moving=moving, settings=settings).save(tmp_path, report=True)
    for secret in ("Doe_Jane", "SERIES 7", "1.2.826.0.1.99"):
        assert secret in (tmp_path / "result.json").read_text() and secret not in page(tmp_path)
    assert tmp_path.name not in page(tmp_path) and "://" not in page(tmp_path)


def test_rows_that_were_not_measured_say_so(saved):
    missing = {key[0] for key, (_, status) in rows(saved).items() if status == "Not measured"}
    assert missing == {"Target", "Mean", "Dice", "Inverse"}
    assert rows(saved)["Inverse", "Its own inverse"][1] == "Within"


def test_landmarks_labels_and_a_reverse_result_fill_the_table(result, breath, folder, tmp_path):
    """The field is a known shift, so that each figure has a closed form."""
    grid = result.field.grid.axial()
    shift = np.eye(4)
    shift[:3, 3] = 2 * grid.voxel_edges_mm[:, 0]
    for name, scans in ("out", (result.fixed, result.moving)), ("back", (result.moving, result.fixed)):
        estimate = replace(result.estimate, field=Field.from_affine(shift, result.field.grid))
        replace(result, fixed=scans[0], moving=scans[1], estimate=estimate).save(tmp_path / name)
    points, box = breath.landmarks(20)[0], torch.zeros(grid.shape, dtype=torch.uint8)
    np.savetxt(tmp_path / "a.csv", points, delimiter=",")
    np.savetxt(tmp_path / "b.csv", points + shift[:3, 3] + [3, 0, 0], delimiter=",")
    box[20:28, 20:40, 20:40] = 9
    write_image(Image(box, grid), labels := str(tmp_path / "labels.nii.gz"))
    files = {"fixed_points": str(tmp_path / "a.csv"), "moving_points": str(tmp_path / "b.csv")}
    report(str(folder), **files, frame="lps", fixed_labels=labels, moving_labels=labels, reverse=str(tmp_path / "back"))
    table = {key[0]: value for key, value in rows(folder).items()}
    assert table["Target"] == ("mean 3.00, 95th percentile 3.00, largest 3.00 mm", "Within")
    assert table["Dice"] == ("0.750", "Outside")
    assert 4 < float(table["Mean"][0].split()[0]) < 8
    assert table["Inverse"][0].startswith(f"mean {4 * grid.spacing_mm[0]:.2f}") and table["Inverse"][1] == "Outside"


def test_a_later_report_has_the_figures_of_the_first(folder):
    first = rows(folder)
    (folder / "report.html").unlink()
    assert write_report(folder) == folder / "report.html" and rows(folder) == first


def test_ct_with_1024_added_is_shown_as_ct(breath, folder):
    write_report(folder, moving=Image(breath.moving.values + 1024, breath.moving.grid))
    assert "Soft tissue" in page(folder)


def test_a_result_of_an_earlier_version_gets_a_report(folder):
    record = json.loads((folder / "result.json").read_text())
    old = {key: value for key, value in record.items() if key not in ("inputs", "checks", "stages_mm")}
    kept = "correlation_before", "correlation_after", "folding_pct", "folding_off_wall_pct", "jacobian_p1"
    old["quality"] = {key: record["quality"][key] for key in (*kept, "jacobian_p99")}
    (folder / "result.json").write_text(json.dumps(old))
    write_report(folder)
    assert "kept no details" in page(folder)


def test_missing_or_wrong_inputs_are_named_and_the_report_stays(result, breath, breath_files, folder):
    before = page(folder)
    for options, message in [
        ({"fixed_points": "a.csv"}, "Give both --fixed_points and --moving_points"),
        ({"fixed": breath.fixed.coarsened(8.0)}, "not on the grid of the fixed scan"),
        ({"fixed": breath_files[1], "moving": breath_files[0]}, "are not the scans of"),
        ({"reverse": folder}, "swapped"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(folder, **options)
    with pytest.raises(InputError, match="also got --titel"):
        report(str(folder), titel="x")
    assert page(folder) == before
    replace(result, moving=breath.moving).save(folder)
    with pytest.raises(InputError, match=r"was not read from a file\. Give it with --moving"):
        write_report(folder)
    assert write_report(folder, moving=breath.moving).exists()


def test_a_report_is_dropped_if_its_result_was_replaced_meanwhile(result, folder, monkeypatch):
    monkeypatch.setattr(later, "render", lambda *_: replace(result, seconds={"total": 1}).save(folder) or "stale")
    with pytest.raises(InputError, match="replaced the result"):
        write_report(folder)
    assert names(folder) == set(FILES)


def test_saving_again_removes_the_earlier_report_and_blocks_but_not_the_users_files(result, tmp_path):
    replace(result, save_blocks=True).save(tmp_path, report=True)
    assert {"report.html", "field_network.nii.gz"} < names(tmp_path)
    write_report(tmp_path)
    assert 'name="stage"' in page(tmp_path)
    (tmp_path / "warped_dose.nii.gz").write_text("mine")
    with pytest.raises(InputError, match="one of the inputs"):
        replace(result, input_paths=(tmp_path / "warped_coarse.nii.gz",)).save(tmp_path)
    result.save(tmp_path)
    assert names(tmp_path) == {*FILES, "warped_dose.nii.gz"}


def test_a_report_html_beside_no_result_is_the_users_own(result, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    result.save(tmp_path)
    assert page(tmp_path) == "mine"


@pytest.mark.parametrize(
    ("flags", "written"),
    [([], True), (["--noreport"], False), (["--no-report"], False), (["--report", "false"], False)],
)
def test_the_command_writes_a_report_unless_told_not_to(result, tmp_path, monkeypatch, flags, written):
    import fire

    monkeypatch.setattr(slipwarp, "register", lambda *_, progress: result, raising=False)
    fire.Fire(register, ["fixed.nii", "moving.nii", str(tmp_path), *flags])
    assert ("report.html" in names(tmp_path)) == written


@pytest.mark.parametrize(
    ("shape", "spacing_mm"), [((512, 512, 600), (0.7, 0.7, 0.6)), ((512, 512, 2000), 1.0), ((2, 3, 2), 5.0)]
)
def test_the_slices_shown_are_few_and_lie_on_the_fields_voxels_at_any_size(shape, spacing_mm):
    grid = Grid.regular(shape, spacing_mm, direction=np.diag([-1, -1, 1]))
    for plane in planes_through(Image(torch.ones(2, 2, 2), grid.axial().resized((2, 2, 2))), grid):
        corners = grid.to_index(plane.grid.to_world([(0, 0, 0), np.array(plane.grid.shape) - 1]))
        assert np.prod(plane.grid.shape) <= PIXELS and np.allclose(corners, corners.round())
        assert ((corners > -0.5) & (corners < shape)).all()


def test_the_jacobian_shown_is_the_fields_own(result):
    whole = Image(result.field.jacobian_determinant(), result.field.grid)
    for plane in planes_through(result.estimate.fixed.body, result.field.grid):
        shown = plane.determinant(result.field, plane.vectors_mm(result.field))
        assert torch.allclose(shown, whole.resampled(plane.grid, nearest=True).values, atol=1e-4)


def test_even_noise_that_fills_every_slice_stays_under_ten_megabytes(saved):
    grid, generator = Grid.regular((182, 182, 182), 1.5).axial(), torch.Generator().manual_seed(0)
    noise = torch.rand(4, *grid.shape, generator=generator)
    body = Image(torch.ones(40, 40, 40), grid.resized((40, 40, 40)))
    scan = Scan(Image(1400 * noise[0] - 400, grid), body, None, None, True)
    stages = {name: Image(noise[0], grid) for name in "abcde"}
    text = render(json.loads((saved / "result.json").read_text()), Field(3 * noise[1:], grid), scan, scan, stages)
    first = PIL.Image.open(io.BytesIO(base64.b64decode(re.search(r"jpeg;base64,([^\"]+)", text)[1])))
    assert len(text.encode()) < 10e6 and first.width * first.height > 0.75 * PIXELS


@pytest.mark.parametrize("kind", ["three slices", "far apart", "oblique", "MR", "initial field", "rigid in a mask"])
def test_unusual_pairs_get_a_report(result, breath, tmp_path, kind):
    fixed, moving, options = breath.fixed, breath.moving, {"preset": "network"}
    if kind == "three slices":
        fixed = fixed.cropped((slice(35, 38), slice(None), slice(None)))
    elif kind == "oblique":
        turn = np.eye(4)
        turn[1:3, 1:3] = [[np.cos(0.25), -np.sin(0.25)], [np.sin(0.25), np.cos(0.25)]]
        fixed = fixed.resampled(fixed.grid.moved(turn), fill=-1000)
    elif kind == "far apart":
        moving = Image(moving.values, moving.grid.reindexed(moving.grid.shape, (250, 0, 0)))
    elif kind == "MR":
        moving = Image((300 - 0.2 * moving.values) * (moving.values > -500), moving.grid)
        options = {"preset": "refine", "stop_after": "rigid"}
    elif kind == "initial field":
        options |= {"initial": result.field}
    else:
        options |= {"stop_after": "rigid", "fixed_mask": breath.lungs}
    found = slipwarp.register(fixed, moving, "lung", **options)
    found.save(tmp_path, report=True)
    expected = {
        "three slices": "<td>3 \N{MULTIPLICATION SIGN}",
        "oblique": "tilted by 14°",
        "MR": "Mutual information, before",
    }
    expected["far apart"] = "the moving scan shifted by"
    assert expected.get(kind, "Guided by") in page(tmp_path) and found.failure is None
