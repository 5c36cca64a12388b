import gzip
import subprocess
import sys

import itk
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage
from tests.grids import (
    OBLIQUE,
    WIDE,
    assert_refused,
    assert_same,
    field_of,
    from_sitk,
    image_of,
    texture,
    to_sitk,
    waves,
)

from slipwarp.data import read_image, write_image
from slipwarp.errors import InputError
from slipwarp.geometry import RAS_TO_LPS, Grid, Image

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


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.float32, torch.bfloat16])
def test_itk_reads_a_written_image(tmp_path, dtype):
    image = Image(image_of(texture, WIDE).values.relu().to(dtype), WIDE)
    write_image(image, tmp_path / "out.nii.gz")
    assert_same(from_sitk(sitk.ReadImage(tmp_path / "out.nii.gz")), image, 0)


def test_nifti_is_not_written_under_another_formats_name(tmp_path, capfd):
    assert_refused(lambda path: write_image(SCAN, path), tmp_path / "out.nrrd", "only NIfTI", capfd)


def test_a_rounded_direction_is_squared_up_and_real_shear_refused(tmp_path, capfd):
    def sheared(amount):
        affine = RAS.copy()
        affine[:3, 2] += amount * 2.5 * RAS[:3, 1] / 1.1
        return saved(nib.Nifti1Image(SCAN.values.numpy(), affine), tmp_path / "tilted.nii")

    direction = read_image(sheared(1e-4)).grid.direction
    np.testing.assert_allclose(direction.T @ direction, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(direction, OBLIQUE.direction, atol=1e-4)
    assert_refused(read_image, sheared(np.tan(np.radians(15))), "sheared by 15.0 degrees", capfd)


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
    assert_refused(read_image, (tmp_path / "scan.raw").rename(tmp_path / "scan.dcm"), "give the folder", capfd)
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
    assert_refused(read_image, tmp_path / f"huge{suffix}", "beyond the limit", capfd)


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
