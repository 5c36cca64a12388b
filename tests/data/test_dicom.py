import shutil
import threading
import warnings

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from pydicom import Dataset, uid
from tests.grids import OBLIQUE, assert_refused, assert_same, centred, from_sitk, grids, image_of, texture

from slipwarp import headers
from slipwarp.data import read_image, read_volumes, volume_names
from slipwarp.data.dicom import find_stack
from slipwarp.data.dicom.slices import leniently
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image

LONG = OBLIQUE.reindexed((14, 12, 30))
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def scan_on(grid=OBLIQUE, plus=0, function=texture):
    return Image((image_of(function, grid).values + plus).round().short(), grid)


def ramp(points):
    """Linear interpolation gives it back exactly."""
    return points @ [11, -17, 23] - 900


def item(**tags):
    dataset = Dataset()
    for key, value in tags.items():
        setattr(dataset, key, value)
    return dataset


def place(grid, k):
    return (
        {"ImagePositionPatient": grid.to_world([0, 0, k]).round(6).tolist()},
        {"ImageOrientationPatient": grid.direction.T[:2].ravel().round(8).tolist()},
        {"PixelSpacing": grid.spacing_mm[1::-1].round(8).tolist()},
    )


def save(path, frames, **tags):
    defaults = {"SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": uid.generate_uid(), "Modality": "CT"}
    defaults |= {"SeriesInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.9", "SeriesNumber": 4}
    defaults |= {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": 1}
    defaults |= {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelData": frames.astype("<i2").tobytes()}
    file = item(**defaults | tags, Rows=frames.shape[-2], Columns=frames.shape[-1])
    file.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def write_series(folder, scan=None, slices=None, prefix="", **tags):
    """File names and instance numbers are shuffled. A tag may be a function of the slice's index."""
    scan = scan or scan_on()
    for k in range(scan.grid.shape[2]) if slices is None else slices:
        own = {"InstanceNumber": k * 7 % 31, "RescaleSlope": 1, "RescaleIntercept": -1024 - k}
        own |= {key: value for part in place(scan.grid, k) for key, value in part.items()}
        own |= {key: value(k) if callable(value) else value for key, value in tags.items()}
        stored = ((scan.values[:, :, k].numpy().T - own["RescaleIntercept"]) / own["RescaleSlope"]).round()
        save(folder / f"{prefix}{k * 7 % 31}.dcm", stored, **own)


def write_enhanced(path, *scans):
    """The frames are out of order, and each scan is a phase."""
    frames, groups = [], []
    for k in np.random.RandomState(0).permutation(scans[0].grid.shape[2]).tolist():
        for phase, scan in enumerate(scans):
            position, orientation, spacing = place(scan.grid, k)
            frames.append(scan.values[:, :, k].numpy().T + 1024 + k)
            groups.append(
                item(
                    PlanePositionSequence=[item(**position)],
                    PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024 - k)],
                    RespiratorySynchronizationSequence=[item(NominalPercentageOfRespiratoryPhase=50 * phase)],
                )
            )
    shared = item(PlaneOrientationSequence=[item(**orientation)], PixelMeasuresSequence=[item(**spacing)])
    tags = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups}
    save(path, np.array(frames), SOPClassUID=uid.EnhancedCTImageStorage, NumberOfFrames=len(frames), **tags)


def read_by_simpleitk(folder):
    return from_sitk(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))))


def test_an_oblique_series_loads_in_place_and_in_hu_despite_other_files(tmp_path, capfd):
    write_series(tmp_path)
    assert_same(read_by_simpleitk(tmp_path), scan_on(), 0)
    write_series(tmp_path, scan_on(Grid.regular(OBLIQUE.shape)), [0], "reference")
    write_series(tmp_path, None, [0, 1], "scout", SeriesInstanceUID="1.2.4", ImageType=["ORIGINAL", "A", "LOCALIZER"])
    write_series(tmp_path, None, [0, 1], "dose", SeriesInstanceUID="1.2.5", Modality="RTDOSE")
    shutil.copy(tmp_path / "7.dcm", tmp_path / "7 - Copy.dcm")
    for name in ("notes.txt", "._7.dcm", ".DS_Store"):
        (tmp_path / name).write_text("not DICOM")
    found = read_image(tmp_path)
    assert_same(found, scan_on(), 0)
    assert found.values.dtype == torch.int16 and capfd.readouterr().err == ""
    uids = {"series_uid": "1.2.3", "frame_of_reference_uid": "1.2.9"}
    assert found.source == {"path": str(tmp_path), "series": "4", **uids}


@given(grids)
def test_slices_in_any_orientation_and_order_lie_where_their_headers_say(tmp_path_factory, grid):
    write_series(folder := tmp_path_factory.mktemp("series"), scan_on(grid))
    found = read_image(folder)
    assert sorted(found.grid.shape) == sorted(grid.shape)
    assert_same(found, image_of(texture, found.grid), 0.6)


def test_the_files_are_listed_in_the_order_of_the_slices(tmp_path):
    write_series(tmp_path)
    positions = [pydicom.dcmread(path).ImagePositionPatient for path in find_stack(tmp_path).files]
    np.testing.assert_allclose(positions, read_image(tmp_path).grid.points_mm()[0, 0], atol=1e-4)


def test_a_series_is_found_in_nested_folders_and_by_one_of_its_files(tmp_path):
    write_series(tmp_path / "é 1/DICOM/PA0/ST0/a", slices=range(4))
    write_series(tmp_path / "é 1/DICOM/PA0/ST0/b", slices=range(4, 10))
    assert_same(read_image(tmp_path), scan_on(), 0)
    write_series(tmp_path)
    write_series(tmp_path, scan_on(plus=50), prefix="b", SeriesInstanceUID="1.2.4")
    assert_same(read_image(tmp_path / "b7.dcm"), scan_on(plus=50), 0)


def test_files_without_a_preamble_load(tmp_path):
    write_series(tmp_path)
    for path in tmp_path.iterdir():
        bare = Dataset({element.tag: element for element in pydicom.dcmread(path)})
        bare.save_as(path, implicit_vr=True, little_endian=True)
    assert_same(read_image(tmp_path), scan_on(), 0)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_lossless_compression_changes_nothing(tmp_path, compressor):
    scan, writer = scan_on(OBLIQUE.reindexed((40, 36, 3))), sitk.ImageFileWriter()
    write_series(tmp_path, scan, RescaleIntercept=0)
    writer.KeepOriginalImageUIDOn()
    writer.UseCompressionOn()
    writer.SetCompressor(compressor)
    for path in list(tmp_path.iterdir()):
        writer.SetFileName(str(path))
        writer.Execute(sitk.ReadImage(path))
        assert ("2000" in pydicom.dcmread(path).file_meta.TransferSyntaxUID.name) == (compressor == "JPEG2000")
        file = pydicom.dcmread(path)
        assert file.file_meta.TransferSyntaxUID.is_compressed
        file.RescaleSlope, file.RescaleIntercept = 2, -1024
        file.save_as(path)
    assert_same(read_image(tmp_path), Image(2 * scan.values - 1024, scan.grid), 0)


@pytest.mark.parametrize("slope", [lambda k: 1.75 + k / 8, lambda k: 2 + k], ids=["fractions", "whole numbers"])
def test_each_pet_slice_has_its_own_scale(tmp_path, slope):
    activity = Image(image_of(texture, OBLIQUE).values * 10 + 30000, OBLIQUE)
    tags = {"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage}
    write_series(tmp_path, activity, RescaleSlope=slope, RescaleIntercept=0, **tags)
    assert_same(read_image(tmp_path), activity, slope(9) / 2)


def test_enhanced_files_load_alone_and_by_phase(tmp_path):
    write_enhanced(tmp_path / "one/IM1", scan_on())
    write_enhanced(tmp_path / "two.dcm", scan_on(), scan_on(plus=50))
    for source in ("one", "one/IM1"):
        assert_same(read_image(tmp_path / source), scan_on(), 0)
    assert_same(read_image(tmp_path / "two.dcm", series="4/50"), scan_on(plus=50), 0)


def test_several_series_are_listed_and_chosen_by_number_uid_or_description(tmp_path):
    write_series(tmp_path, SeriesDescription="Lung")
    write_series(
        tmp_path, scan_on(plus=50), None, "b", SeriesInstanceUID="1.2.4", SeriesNumber=1, SeriesDescription="Soft"
    )
    options = r"1 \(CT, Soft, 10 slices\); 4 \(CT, Lung, 10 slices\). Choose one with --moving_series"
    for series in (None, 2, "Lun"):
        with pytest.raises(InputError, match=options):
            read_image(tmp_path, "moving scan", series)
    for series in (1, "1", "1.2.4", "soft"):
        assert_same(read_image(tmp_path, series=series), scan_on(plus=50), 0)


@pytest.mark.parametrize("series_uids", [("1.2.3", "1.2.4"), ("", "")], ids=["own UIDs", "anonymised"])
def test_series_with_the_same_number_get_names_of_their_own(tmp_path, series_uids):
    for index, series_uid in enumerate(series_uids):
        write_series(tmp_path / str(index), scan_on(plus=50 * index), SeriesInstanceUID=series_uid)
    with pytest.raises(InputError, match=r"4-1 .* 4-2"):
        read_image(tmp_path, series=4)
    assert_same(read_image(tmp_path, series="4-2"), scan_on(plus=50), 0)


@pytest.mark.parametrize("offset", [0, 0.5, 0.3, 4], ids=["same places", "halfway", "between", "half overlap"])
@pytest.mark.parametrize(
    "tags",
    [
        lambda n: {"AcquisitionNumber": n},
        lambda n: {"TemporalPositionIdentifier": n},
        lambda n: {"AcquisitionTime": f"1200{n}0"},
        lambda n: {"InstanceNumber": lambda k: 10 * n - k},
    ],
    ids=["number", "time point", "time", "instances"],
)
def test_two_acquisitions_in_one_series_are_never_interleaved(tmp_path, capfd, tags, offset):
    second = scan_on(OBLIQUE.reindexed(OBLIQUE.shape, (0, 0, offset)), 50)
    write_series(tmp_path, **tags(1))
    write_series(tmp_path, second, prefix="b", **tags(2))
    assert_refused(read_image, tmp_path, r"2 DICOM volumes: 4/\d+ .*10 slices.*10 slices", capfd)
    assert_same(read_image(tmp_path, series=volume_names(tmp_path)[1]), second, 0)


def test_the_slabs_of_a_step_and_shoot_scan_are_one_volume(tmp_path):
    write_series(tmp_path, AcquisitionNumber=lambda k: k // 4, AcquisitionTime=lambda k: f"12000{k // 4}")
    assert_same(read_image(tmp_path), scan_on(), 0)


@pytest.mark.parametrize("layout", ["a series each", "one series"])
def test_phases_come_in_order_without_the_average(tmp_path, layout):
    for number, caption in enumerate(["50.0%", "Average 0-90%", "0.0%", "MIP", "10.0%", "free breathing"]):
        own = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number, "SeriesDescription": f"Gated, {caption}"}
        tags = own if layout == "a series each" else {"ImageComments": caption}
        write_series(tmp_path, scan_on(plus=number), prefix=f"{number}_", **tags)
    phases = list(read_volumes(tmp_path))
    assert [phase.source["series"] for phase in phases] == volume_names(tmp_path)
    for phase, number in zip(phases, (2, 4, 0), strict=True):
        assert_same(phase, scan_on(plus=number), 0)
        assert_same(read_image(tmp_path, series=phase.source["series"]), phase, 0)


def test_a_ct_and_a_pet_are_not_taken_for_phases(tmp_path, capfd):
    write_series(tmp_path)
    write_series(tmp_path, prefix="b", SeriesInstanceUID="1.2.4", Modality="PT")
    assert_refused(volume_names, tmp_path, "not of one 4D scan", capfd)


@pytest.mark.parametrize(
    "slices",
    [[k for k in range(30) if k != 11], [*range(0, 12, 2), *range(12, 20), *range(20, 30, 3)]],
    ids=["a missing slice", "three spacings"],
)
def test_uneven_slices_are_put_on_the_even_grid(tmp_path, caplog, slices):
    scan = scan_on(LONG, function=ramp)
    write_series(tmp_path, scan, slices)
    found = read_image(tmp_path)
    assert_same(found, scan, 1)
    assert torch.equal(found.values[:, :, slices], scan.values[:, :, slices])
    assert "mm apart" in found.source["resampled"] and found.source["resampled"] in caplog.text


@pytest.mark.parametrize("degrees", [-25, 12])
def test_a_gantry_tilt_is_resampled_and_every_voxel_stays_in_its_place(tmp_path, degrees):
    affine = centred((14, 40, 10), (0.7, 1.1, 2.5)).affine
    affine[1:3, 1] = 1.1 * np.cos(np.radians(degrees)), 1.1 * np.sin(np.radians(degrees))
    tilted = Grid((14, 40, 10), affine)
    write_series(tmp_path, scan_on(tilted, function=ramp))
    found = read_image(tmp_path)
    np.testing.assert_allclose(found.grid.direction.T @ found.grid.direction, np.eye(3), atol=1e-6)
    rows = tilted.to_index(found.grid.points_mm())[..., 1]
    seen = (rows > -0.01) & (rows < 39.01)
    assert seen.sum() >= 14 * 39 * 10
    np.testing.assert_allclose(found.values[seen], ramp(found.grid.points_mm())[seen], atol=1.1)


@pytest.mark.parametrize(
    "parts, cause",
    [
        ([], "no DICOM series"),
        ([{"slices": [0]}], "no DICOM series"),
        ([{"slices": [0, 1, 2, 8, 9]}], "15 mm of it are missing after slice 3"),
        ([{"scan": scan_on(LONG), "slices": [k for k in range(30) if k % 3]}], "many are missing"),
        ([{}, {"prefix": "b"}], "share a position"),
        ([{}, {"prefix": "b", "scan": scan_on(Grid.regular(OBLIQUE.shape))}], "2 DICOM volumes"),
    ],
)
def test_a_folder_that_is_not_one_usable_stack_is_refused(tmp_path, capfd, parts, cause):
    for part in parts:
        write_series(tmp_path, **part)
    assert_refused(read_image, tmp_path, cause, capfd)


@pytest.mark.parametrize("name", ["0.dcm", "28.dcm"], ids=["first", "middle"])
def test_a_slice_cut_short_anywhere_is_refused(tmp_path, capfd, name):
    write_series(tmp_path)
    data = (tmp_path / name).read_bytes()
    for length in range(0, len(data) - 2, 7):
        (tmp_path / name).write_bytes(data[:length])
        assert_refused(read_image, tmp_path, f"{name} is cut short", capfd)


def test_a_series_beyond_the_limit_is_refused_before_its_voxels_are_missed(tmp_path, capfd, monkeypatch):
    write_series(tmp_path, PixelData=b"")
    monkeypatch.setattr(headers, "MOST_VOXELS", 14 * 12 * 10 - 1)
    assert_refused(read_image, tmp_path, "beyond the limit", capfd)
    monkeypatch.setattr(headers, "MOST_VOXELS", 14 * 12 - 1)
    assert_refused(headers.refuse_oversized, tmp_path, "beyond the limit", capfd)


def test_a_real_jpeg2000_series_loads_as_in_simpleitk(real_data):
    found = read_image(real_data / "dicom/jpeg2000")
    assert_same(found, read_by_simpleitk(real_data / "dicom/jpeg2000"), 0)
    assert found.grid.shape == (512, 512, 20) and found.grid.spacing_mm[2] == pytest.approx(2)


def test_two_real_acquisitions_in_one_series_are_listed_and_read_apart(real_data, capfd):
    folder = real_data / "dicom/two_acquisitions"
    assert_refused(read_image, folder, "4/1 .*acquisition 1, 12 slices.*4/2 .*acquisition 2, 12 slices", capfd)
    for number in (1, 2):
        own = [path for path in folder.iterdir() if pydicom.dcmread(path).AcquisitionNumber == number]
        own.sort(key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
        assert_same(read_image(folder, series=number), from_sitk(sitk.ReadImage(own)), 0)


def test_two_threads_leave_the_warning_filters_as_they_were():
    before, inside, finished = list(warnings.filters), threading.Event(), threading.Event()

    def later():
        with leniently():
            inside.set()
            finished.wait(5)

    thread = threading.Thread(target=later)
    with leniently():
        thread.start()
        inside.wait(0.2)  # Without a lock, it enters now and leaves last.
    finished.set()
    thread.join()
    assert warnings.filters == before
