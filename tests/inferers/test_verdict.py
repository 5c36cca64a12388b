"""The self-check passes good fields, and names what is wrong with wrecked ones."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import slipwarp
from slipwarp import InputError
from slipwarp.anatomy import inside_pleura
from slipwarp.data import read_image
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import rescale
from slipwarp.inferers.scan import Scan
from slipwarp.inferers.verdict import _distortion, self_check
from slipwarp.metrics import folding, jacobian_figures
from slipwarp.metrics.agreement import shared_information
from slipwarp.pipeline import save_and_report


@pytest.fixture(scope="module")
def scans(breath):
    return Scan.prepare(breath.fixed, 4.0), Scan.prepare(breath.moving, 4.0)


def failed(verdict):
    return {name for name, check in verdict.checks.items() if check.passed is False}


def shaken(field, mm, cell_mm):
    cells = field.grid.coarsened(cell_mm)
    noise = torch.randn(3, *cells.shape, generator=torch.Generator().manual_seed(0))
    return Field(field.vectors_mm + mm * rescale(noise, cells, field.grid, cubic=True), field.grid)


def linear(grid, scale=1.0, shift_mm=0.0):
    matrix = np.diag([*np.broadcast_to(scale, 3), 1.0])
    matrix[:3, 3] = grid.centre_mm - matrix[:3, :3] @ grid.centre_mm + shift_mm
    return Field.from_affine(matrix, grid)


def test_the_true_field_passes_every_check(breath, scans):
    verdict = self_check(breath.truth, breath.fixed, *scans)
    assert verdict.failure is None and all(check.passed for check in verdict.checks.values())
    assert verdict.figures["correlation_after"] > verdict.figures["correlation_before"]


def test_scans_that_began_aligned_need_gain_nothing(breath, scans):
    assert self_check(linear(breath.fixed.grid), breath.fixed, scans[0], scans[0]).failure is None


@pytest.mark.parametrize(
    ("wreck", "expected"),
    [
        (lambda field: linear(field.grid, shift_mm=[0, 0, 1000]), {"overlap"}),
        (lambda field: shaken(field, 15, 80), {"similarity", "anatomy"}),
        (lambda field: shaken(field, 4, 8), {"folding"}),
        (lambda field: linear(field.grid, [-1, 1, 1]), {"folding"}),
        (lambda field: linear(field.grid, 0.4), {"volume"}),
        (lambda field: Field(field.vectors_mm * torch.nan, field.grid), {"folding"}),
    ],
    ids=["out of view", "smoothly wrong", "rough", "mirrored", "collapsed", "not a number"],
)
def test_a_wrecked_field_fails_the_check_that_names_its_fault(breath, scans, wreck, expected):
    verdict = self_check(wreck(breath.truth), breath.fixed, *scans)
    assert expected <= failed(verdict) and np.isfinite(list(verdict.figures.values())).all()
    assert all(verdict.checks[name].finding in verdict.failure for name in expected)


def test_across_modalities_lost_information_fails_and_anatomy_is_not_judged(breath, scans):
    other = Scan.prepare(Image((breath.moving.values + 1100).clamp(0, 1300) % 1150, breath.moving.grid), 4.0)
    good, bad = (self_check(f, breath.fixed, scans[0], other) for f in (breath.truth, shaken(breath.truth, 40, 150)))
    assert not other.hounsfield and good.failure is None and good.checks["anatomy"].passed is None
    assert "similarity" in failed(bad)


def test_a_wrecked_result_says_so_on_the_console_in_its_files_and_by_an_error(breath, tmp_path, capsys):
    result = slipwarp.register(breath.fixed, breath.moving, preset="fast")
    wrecked = replace(result, estimate=replace(result.estimate, field=shaken(result.field, 4, 8)))
    with pytest.raises(InputError, match=r"failed: .*the field folds in"):
        save_and_report(wrecked, tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["checks"]["folding"]["passed"] is False and "folds" in record["failure"]
    assert "Self-check failed" in capsys.readouterr().out and "Self-check passed" in str(result)
    assert "Do not use this field" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_shared_information_runs_from_nothing_for_unrelated_values_to_most_for_related_ones():
    values = 2000 * torch.rand(2, 100_000, generator=torch.Generator().manual_seed(0)) - 1000
    unrelated, inverted = (shared_information(values[0], b, torch.ones(100_000)) for b in (values[1], -values[0]))
    assert unrelated < 0.01 and inverted > 0.5


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_figures_taken_in_slabs_equal_those_of_the_whole_volume(breath, scans, monkeypatch, order, sign):
    body, lungs, ct = scans[0].body, scans[0].lungs, breath.fixed.axial()
    field = shaken(breath.truth, 3, 8).resampled(ct.grid)
    inside, lung = body.rescaled(ct.grid).values.numpy() > 0.5, inside_pleura(ct, lungs).numpy()
    wall = ndimage.binary_dilation(lung, iterations=2) & ~ndimage.binary_erosion(lung, iterations=2)
    determinant = field.jacobian_determinant().numpy()
    off_wall = determinant[inside & ~wall]
    expected = {
        "folding_pct": 100 * (determinant[inside] <= 0).mean(),
        "folding_off_wall_pct": 100 * (off_wall <= 0).mean(),
        "extreme_volume_pct": 100 * (((off_wall > 0) & (off_wall < 1 / 8)) | (off_wall > 8)).mean(),
    }
    grid = ct.grid.reindexed(ct.grid.shape, (np.array(ct.grid.shape) - 1) * (sign < 0), sign).permuted(order)
    monkeypatch.setattr(folding, "_SLAB_VOXELS", 1)
    found = jacobian_figures(field.resampled(grid), ct.resampled(grid), body, lungs)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_uniform_scaling_gives_its_cube_as_every_percentile():
    grid = Grid.regular((9, 10, 11), (1, 2, 3))
    ones = Image(torch.ones(grid.shape), grid)
    figures = jacobian_figures(linear(grid, 2.1), ones, ones.axial(), None)
    assert [figures[f"jacobian_{name}"] for name in ("p1", "median", "p99")] == pytest.approx([2.1**3] * 3, rel=1e-4)
    assert (figures["extreme_volume_pct"], figures["folding_pct"]) == (100, 0)


def slices(folder, name, start=0.0, stop=1.0):
    scan = read_image(folder / f"{name}.nii.gz").axial()
    count = len(scan.values)
    return scan.cropped((slice(int(start * count), int(stop * count)), slice(None), slice(None)))


@pytest.mark.parametrize(
    ("fixed", "moving", "options", "same"),
    [
        (("body/hcc_007_a",), ("body/tcga_thca_A4MA", 0, 0.28), {}, False),
        (("chest/lidc_0293", 0.55), ("body/hcc_007_a",), {}, False),
        (("body/tcga_thca_A4MA", 0, 0.3), ("body/ccth_A01", 0, 0.35), {}, True),
        (("body/tcga_thca_A4MA", 0, 0.3), ("body/ccth_A01", 0, 0.35), {"stop_after": "rigid"}, True),
    ],
    ids=["abdomen and pelvis", "upper chest and abdomen", "two pelvises", "two pelvises, rigidly"],
)
def test_different_body_parts_fail_and_different_patients_pass(real_data, fixed, moving, options, same):
    result = slipwarp.register(slices(real_data, *fixed), slices(real_data, *moving), preset="fast", **options)
    assert (result.failure is None) == same


def test_distortion_is_the_ratio_of_the_stretches_whatever_the_turn_and_shift():
    grid, transform = Grid.regular((9, 10, 11), (1, 2, 3)), np.eye(4)
    transform[:3] = [[0, 1.5, 0, 40], [-0.5, 0, 0, -7], [0, 0, 1, 300]]
    assert _distortion(Field.from_affine(transform, grid), torch.ones(grid.shape)) == pytest.approx(3, rel=1e-3)
