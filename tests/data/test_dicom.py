import os
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from tests.grids import OBLIQUE, assert_refused, assert_same, from_sitk, image_of, texture, to_sitk

from slipwarp.data import images, read_image
from slipwarp.geometry import Grid, Image

SAMPLES = Path(os.environ.get("SLIPWARP_DICOM_SAMPLES", Path(__file__).parents[3] / "shared/data/dicom"))
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set SLIPWARP_DICOM_SAMPLES to the real series")


def scan_on(grid):
    return Image(image_of(texture, grid).values.short(), grid)


def write_series(folder, grid=OBLIQUE, slices=None, uid="1.2.3", prefix=""):
    """File names and instance numbers are shuffled, so that only positions tell the order."""
    volume, writer = to_sitk(scan_on(grid)), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    numbers = lambda values: "\\".join(f"{value:.8f}" for value in values)  # noqa: E731
    for k in range(grid.shape[2]) if slices is None else slices:
        plane = sitk.GetImageFromArray(sitk.GetArrayFromImage(volume)[k].astype(np.float64))
        plane.SetSpacing(grid.spacing_mm[:2].tolist())
        tags = {
            "0008|0060": "CT",
            "0008|0016": "1.2.840.10008.5.1.4.1.1.2",
            "0020|000e": uid,
            "0020|0013": str(k * 7 % 11),
            "0020|0032": numbers(grid.to_world([0, 0, k])),
            "0020|0037": numbers(grid.direction.T[:2].ravel()),
            "0028|0100": "16",
            "0028|0101": "16",
            "0028|0102": "15",
            "0028|0103": "1",
            "0028|1052": str(-1024 - k),
            "0028|1053": "1",
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{prefix}{k * 7 % 11}.dcm"))
        writer.Execute(plane)


def test_an_oblique_series_loads_in_place_and_in_hu_despite_other_files(tmp_path, capfd):
    write_series(tmp_path)
    write_series(tmp_path, slices=[0], uid="1.2.4", prefix="localiser")
    (tmp_path / "notes.txt").write_text("not DICOM")
    assert_same(read_image(tmp_path), scan_on(OBLIQUE), 0)
    assert capfd.readouterr().err == ""


TILTED = Grid((6, 5, 4), [[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 2, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    "parts, cause",
    [
        ([], "no DICOM series"),
        ([{"slices": [0]}], "no DICOM series"),
        ([{"slices": [0, 1, 2, 4, 5]}], "2.5 to 5 mm apart"),
        ([{}, {"prefix": "b"}], "share a position"),
        ([{}, {"prefix": "b", "uid": "1.2.4"}], r"2 DICOM series \(of 10, 10 slices\)"),
        ([{}, {"prefix": "b", "slices": [0], "grid": Grid.regular(OBLIQUE.shape)}], "not parallel"),
        ([{}, {"slices": [3], "grid": OBLIQUE.reindexed((5, 5, 10))}], "differ in size"),
        ([{}, {"slices": [3], "grid": OBLIQUE.reindexed(OBLIQUE.shape, 0, (2, 2, 1))}], "differ in size"),
        ([{}, {"slices": [3], "grid": OBLIQUE.reindexed(OBLIQUE.shape, (4, 0, 0))}], "sheared"),
        ([{"grid": TILTED}], "gantry tilt"),
    ],
)
def test_a_folder_that_is_not_one_even_stack_is_refused(tmp_path, capfd, parts, cause):
    for part in parts:
        write_series(tmp_path, **part)
    assert_refused(read_image, tmp_path, cause, capfd)


@pytest.mark.parametrize("name", ["0.dcm", "3.dcm"], ids=["first", "middle"])
def test_a_slice_cut_short_is_refused(tmp_path, capfd, name):
    write_series(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    assert_refused(read_image, tmp_path, "cut short", capfd)


def test_a_series_beyond_the_limit_is_refused(tmp_path, capfd, monkeypatch):
    write_series(tmp_path)
    monkeypatch.setattr(images, "MOST_VOXELS", 14 * 12 * 10 - 1)
    assert_refused(read_image, tmp_path, "beyond the limit", capfd)


@needs_samples
def test_a_real_jpeg2000_series_loads_as_in_simpleitk():
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(SAMPLES / "jpeg2000"))
    found = read_image(SAMPLES / "jpeg2000")
    assert_same(found, from_sitk(sitk.ReadImage(names)), 0)
    assert found.grid.shape == (512, 512, 20) and found.grid.spacing_mm[2] == pytest.approx(2)


@needs_samples
def test_two_real_acquisitions_in_one_series_are_refused(capfd):
    assert_refused(read_image, SAMPLES / "two_acquisitions", "two acquisitions", capfd)
