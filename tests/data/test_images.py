import gzip
import resource
import subprocess
import sys

import itk
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import LoadImage
from tests.grids import (
    OBLIQUE,
    WIDE,
    assert_refused,
    assert_same,
    field_of,
    from_sitk,
    grids,
    image_of,
    restored,
    storages,
    texture,
    to_sitk,
    waves,
)

from slipwarp.data import file_names, read_image, read_volumes, volume_names, write_image
from slipwarp.errors import InputError
from slipwarp.geometry import RAS_TO_LPS, Grid, Image
from slipwarp.headers import refuse_oversized

SCAN = Image(image_of(texture, OBLIQUE).values.short(), OBLIQUE)
RAS = RAS_TO_LPS @ OBLIQUE.affine
SUFFIXES = [".nii", ".nii.gz", ".mha", ".nrrd"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def saved(image, path, compress=False):
    nib.save(image, path) if isinstance(image, nib.Nifti1Image) else sitk.WriteImage(image, path, compress)
    return path


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".mhd", ".nhdr"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"])
def test_files_from_itk_keep_their_place_values_and_kind_of_number(tmp_path, suffix, dtype):
    array = np.arange(1680).reshape(OBLIQUE.shape).astype(dtype)
    array[0, 0, 0] = 0.5 if dtype[0] == "f" else min(np.iinfo(dtype).max, 2**40 + 1)
    scan = Image(torch.from_numpy(array), OBLIQUE)
    found = read_image(saved(to_sitk(scan), tmp_path / f"scan{suffix}", compress=dtype == "i2"))
    assert_same(found, scan, 0)
    assert found.values.is_floating_point() == (dtype[0] == "f")


@pytest.mark.parametrize("name", ["A.NII", "A.NII.GZ", "a.Nii.gz", "A.MHA", "A.NRRD", "é 肺.nii.gz", "é 肺.mha"])
def test_the_case_and_letters_of_a_name_do_not_matter(tmp_path, name):
    path = saved(to_sitk(SCAN), tmp_path / f"scan{name[name.index('.') :].lower()}").rename(tmp_path / name)
    assert_same(read_image(path), SCAN)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("variant", ["qform", "sform", "scaled", "big-endian", "trailing axis", "metres", "NIfTI-2"])
def test_nifti_variants_load_alike(tmp_path, capfd, variant, suffix):
    values, affine = SCAN.values.numpy(), np.diag([1e-3, 1e-3, 1e-3, 1]) @ RAS if variant == "metres" else RAS
    values = {"scaled": 2 * (values + 1024), "trailing axis": values[..., None]}.get(variant, values)
    header = nib.Nifti1Header(endianness=">") if variant == "big-endian" else None
    image = (nib.Nifti2Image if variant == "NIfTI-2" else nib.Nifti1Image)(values, None, header, dtype=np.int16)
    (image.set_qform if variant == "qform" else image.set_sform)(affine, 1)
    image.header.set_xyzt_units("meter" if variant == "metres" else "mm")
    if variant == "scaled":
        image.header.set_slope_inter(0.5, -1024)
    assert_same(read_image(saved(image, tmp_path / f"scan{suffix}")), SCAN, 0)
    assert capfd.readouterr().err == ""


def test_objects_of_nibabel_itk_and_monai_load_like_their_file(tmp_path):
    path = saved(to_sitk(SCAN), tmp_path / "scan.nii.gz")
    loaded = LoadImage(ensure_channel_first=True)(path)
    in_lps = MetaTensor(SCAN.values, torch.from_numpy(OBLIQUE.affine), meta={"space": "LPS"})
    from_itk = itk.imread(saved(to_sitk(SCAN), tmp_path / "scan.mha"), imageio=itk.MetaImageIO.New())
    flipped = nib.Nifti1Image(SCAN.values.flip(0).numpy()[::-1], RAS)
    for source in (SCAN, nib.load(path), flipped, loaded, loaded[None], in_lps, from_itk):
        assert_same(read_image(source), SCAN, 0)


@pytest.mark.parametrize(
    "source, cause",
    [(np.zeros((4, 4, 4)), "ndarray"), (MetaTensor(torch.zeros(2, 4, 4, 1)), "3D"), (MetaTensor(torch.eye(4)), "3D")],
)
def test_an_unusable_object_is_named_by_its_role(source, cause):
    with pytest.raises(InputError, match=f"the fixed scan: .*{cause}"):
        read_image(source, "fixed scan")


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".mhd", ".NRRD"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "int64", "float32", "float64", "bfloat16"])
def test_itk_reads_a_written_image(tmp_path, suffix, dtype):
    image = Image(image_of(texture, WIDE).values.clamp(0, 120).to(getattr(torch, dtype)), WIDE)
    write_image(image, path := tmp_path / f"é 1{suffix}")
    assert sorted(file.name for file in tmp_path.iterdir()) == sorted(file_names(path))
    found = from_sitk(sitk.ReadImage(path))
    assert_same(found, image, 0)
    assert found.values.dtype == getattr(torch, {"bool": "uint8", "bfloat16": "float32"}.get(dtype, dtype))


@given(grids, storages, st.sampled_from(SUFFIXES))
def test_storage_order_never_moves_a_voxel_in_writing_and_reading(tmp_path_factory, grid, storage, suffix):
    write_image(restored(image_of(texture, grid), storage), path := tmp_path_factory.getbasetemp() / f"scan{suffix}")
    found = read_image(path)
    assert_same(found, image_of(texture, found.grid), 0.1)
    np.testing.assert_allclose(found.grid.centre_mm, grid.centre_mm, atol=1e-3)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_full_disk_ends_a_compressed_write(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    noise = Image(torch.rand(128, 128, 128), Grid.regular((128, 128, 128)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_image(noise, tmp_path / "out.nii.gz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_nifti_is_not_written_under_another_formats_name(tmp_path, capfd):
    assert_refused(lambda path: write_image(SCAN, path), tmp_path / "out.nhdr", "end the name in", capfd)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_volumes_of_a_4d_file_come_in_order_or_by_number(tmp_path, suffix):
    phases = [Image(SCAN.values + 7 * index, OBLIQUE) for index in range(4)]
    path = saved(sitk.JoinSeries([to_sitk(phase) for phase in phases]), tmp_path / f"4d{suffix}")
    assert volume_names(path) == ["0", "1", "2", "3"]
    for found, phase in zip(list(read_volumes(path)), phases, strict=True):
        assert_same(found, phase, 0)
        assert_same(read_image(path, series=found.source["series"]), phase, 0)
    for series, cause in ((None, "--fixed_series, from 0 to 3"), (4, "no series 4"), ("-1", "no series -1")):
        with pytest.raises(InputError, match=cause):
            read_image(path, "fixed scan", series)


def sheared(amount):
    affine = OBLIQUE.affine.copy()
    affine[:3, 2] += amount * 2.5 * OBLIQUE.direction[:, 1]
    return Grid(OBLIQUE.shape, affine)


def as_nifti(image):
    return nib.Nifti1Image(image.values.numpy(), RAS_TO_LPS @ image.grid.affine)


def test_a_rounded_direction_is_squared_up():
    found = read_image(as_nifti(Image(SCAN.values, sheared(1e-4))))
    np.testing.assert_allclose(found.grid.direction.T @ found.grid.direction, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(found.grid.direction, OBLIQUE.direction, atol=1e-4)
    assert torch.equal(found.values, SCAN.values)


@given(storages)
def test_a_sheared_header_is_resampled_in_any_storage_order(storage):
    def ramp(points):
        return points @ [3, -5, 7] - 900

    grid = sheared(np.tan(np.radians(15)))
    found = read_image(as_nifti(restored(image_of(ramp, grid), storage)))
    np.testing.assert_allclose(found.grid.direction.T @ found.grid.direction, np.eye(3), atol=1e-6)
    rows = grid.to_index(found.grid.points_mm())[..., 1]
    seen = (rows > -0.001) & (rows < 11.001)
    assert seen.sum() >= 14 * 11 * 10 and "15.0 degrees" in found.source["resampled"]
    np.testing.assert_allclose(found.values[seen], ramp(found.grid.points_mm())[seen], atol=0.02)


def test_sheared_labels_are_not_blended():
    labels = Image(torch.tensor([0, 2, 117, 1000]).short()[SCAN.values.long() % 4], sheared(0.3))
    found = read_image(as_nifti(labels))
    assert torch.equal(*(image.values.flatten().bincount()[1:] for image in (found, labels)))


def test_shear_that_no_gantry_tilt_explains_is_refused(tmp_path, capfd):
    image = Image(SCAN.values, Grid(OBLIQUE.shape, np.eye(4) + 0.2 * np.pad(np.ones((3, 3)), (0, 1))))
    assert_refused(read_image, saved(as_nifti(image), tmp_path / "skew.nii"), "sheared by", capfd)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda data: b"", "empty|header"),
        (lambda data: b"not a scan\n" * 100, "header|damaged"),
        (lambda data: data[:60], "header|cut short"),
        (lambda data: data[:-300], "cut short"),
    ],
    ids=["empty", "text", "cut header", "cut voxels"],
)
def test_a_broken_file_is_refused(tmp_path, capfd, suffix, compress, spoil, cause):
    path = saved(to_sitk(SCAN), tmp_path / f"scan{suffix}", compress)
    path.write_bytes(spoil(path.read_bytes()))
    assert_refused(read_image, path, cause, capfd)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".mhd", ".nhdr"])
@pytest.mark.parametrize("at", [-1500, -500, -60])
def test_damaged_compressed_voxels_are_refused(tmp_path, capfd, suffix, at):
    path = saved(to_sitk(SCAN), tmp_path / f"scan{suffix}", compress=True)
    voxels = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    data = voxels.read_bytes()
    voxels.write_bytes(data[:at] + bytes(20) + data[at + 20 :])
    assert_refused(read_image, path, "damaged", capfd)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "image, cause",
    [
        (sitk.Image([5, 4], sitk.sitkInt16), r"\(5, 4\), and one 3D volume"),
        (sitk.Image([5, 4, 1], sitk.sitkInt16), "one 3D volume"),
        (sitk.Image([5, 4, 3, 2], sitk.sitkInt16), r"\(5, 4, 3, 2\), and one 3D volume"),
        (to_sitk(field_of(waves, OBLIQUE)), "one 3D volume"),
        (sitk.GetImageFromArray(np.where(np.arange(60).reshape(3, 4, 5) == 7, np.nan, 0)), "1 of its values are NaN"),
        (sitk.GetImageFromArray(np.full((3, 4, 5), 1e300)), "infinite"),
    ],
    ids=["2D", "one slice", "4D", "vectors", "NaN", "overflow"],
)
def test_a_file_that_is_not_one_finite_volume_is_refused(tmp_path, capfd, suffix, image, cause):
    assert_refused(read_image, saved(image, tmp_path / f"scan{suffix}"), cause, capfd)


def test_missing_files_and_unknown_formats_are_refused(tmp_path, capfd):
    assert_refused(read_image, tmp_path / "absent.nii", "no such file", capfd)
    header = saved(to_sitk(SCAN), tmp_path / "scan.mhd")
    assert_refused(
        read_image, (tmp_path / "scan.raw").rename(tmp_path / "scan.dcm"), "not NIfTI, MetaImage, NRRD or DICOM", capfd
    )
    assert_refused(read_image, header, "data file that is missing", capfd)


@pytest.mark.parametrize("key, value, cause", [("sform_code", 0, "no orientation"), ("datatype", 999, "data code")])
def test_an_unusable_nifti_header_is_refused(tmp_path, capfd, caplog, key, value, cause):
    image = nib.Nifti1Image(SCAN.values.numpy(), RAS)
    data = image.to_bytes()
    header = nib.Nifti1Header(data[:348])
    header[key] = value
    (tmp_path / "scan.nii").write_bytes(header.binaryblock + data[348:])
    assert_refused(read_image, tmp_path / "scan.nii", cause, capfd)
    assert not caplog.records


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_oversized_header_is_refused_before_its_voxels_are_missed(tmp_path, capfd, suffix):
    header = nib.Nifti1Header()
    header.set_data_shape((1024, 1024, 1025))
    data = {
        ".nii": header.binaryblock + bytes(4),
        ".nii.gz": gzip.compress(header.binaryblock + bytes(4)),
        ".mha": b"NDims = 3\nDimSize = 1024 1024 1025\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n",
        ".nrrd": b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1024 1024 1025\nencoding: raw\n\n",
    }
    (tmp_path / f"huge{suffix}").write_bytes(data[suffix])
    for read in (read_image, refuse_oversized):
        assert_refused(read, tmp_path / f"huge{suffix}", "beyond the limit", capfd)


def test_a_ras_nrrd_loads_in_lps(tmp_path):
    (tmp_path / "scan.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nspace: right-anterior-superior\nsizes: 2 2 2\nencoding: ascii\n"
        "space directions: (1,0,0) (0,2,0) (0,0,3)\nspace origin: (4,5,6)\n\n0 1 2 3 4 5 6 7\n"
    )
    expected = Image(torch.arange(8).view(2, 2, 2).permute(2, 1, 0), Grid.regular((2, 2, 2), (-1, -2, 3), (-4, -5, 6)))
    assert_same(read_image(tmp_path / "scan.nrrd"), expected)


def test_reading_nifti_loads_none_of_itks_libraries(tmp_path):
    # MONAI imports the `itk` package itself, which loads its libraries only when they are used.
    code = "import sys, slipwarp.data as d; d.read_image(sys.argv[1]); print([m for m in sys.modules if '_ITK' in m])"
    path = saved(to_sitk(SCAN), tmp_path / "scan.nii.gz")
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[]\n"
    assert itk.MetaImageIO and any("_ITK" in name for name in sys.modules)
