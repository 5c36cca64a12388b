from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from tests.dicom_objects import write_ct
from tests.grids import (
    OBLIQUE,
    SHIFT,
    WIDE,
    assert_same,
    centred,
    constant_field,
    field_of,
    from_sitk,
    image_of,
    rotation,
    sitk_transform,
    texture,
    to_sitk,
    waves,
)
from tests.results import command, stored_result

import slipwarp
from slipwarp.anatomy.content import kind_by_content
from slipwarp.applying import apply
from slipwarp.data import read_field, read_image, write_field, write_image
from slipwarp.data.carrier import Carrier
from slipwarp.data.labels import header_names
from slipwarp.errors import InputError
from slipwarp.evaluation import evaluate
from slipwarp.geometry import Grid, Image

LINE = Grid.regular((41, 3, 3), 2.0)
OTHER = centred((25, 24, 23), 2.4, (12, 17, 35), rotation(-5, 20, 10))


def ramp(grid, gain=1.0, offset=0.0):
    return image_of(lambda p: gain * p[..., 0] + offset, grid)


def carried(image, *words, results=("shift",)):
    write_image(image, "in.nii.gz")
    command("apply", *results, "in.nii.gz", "out.nii.gz", *words)
    return read_image("out.nii.gz")


def test_a_ramp_on_any_grid_gains_the_shift_on_the_fixed_grid():
    assert_same(carried(ramp(OTHER)), ramp(OBLIQUE, offset=3))


def test_the_inverse_takes_a_ramp_to_the_moving_grid():
    assert_same(carried(ramp(centred((40, 40, 40), 3.1)), "--inverse"), ramp(WIDE, offset=-3), 0.01)


def test_the_user_names_the_grid_and_its_spacing():
    small = centred((6, 5, 4), 3.0)
    write_image(ramp(small), "001.nii")
    assert_same(carried(ramp(OTHER), "--grid", "001.nii"), ramp(small, offset=3))
    assert_same(carried(ramp(OTHER), "--grid", "001.nii", "--spacing_mm", 1.5), ramp(small.respaced(1.5), offset=3))


def test_the_inverse_is_no_negated_field_and_a_chain_no_sum():
    stored_result(Path("grow"), field_of(lambda p: 0.25 * p * [1, 0, 0], LINE), LINE)
    write_field(constant_field((4, 0, 0), LINE), "four.nii")
    wide = ramp(Grid.regular((70, 3, 3), 2.0), offset=0.5)
    assert carried(wide, "--inverse", results=["grow"]).values[25, 1, 1] == pytest.approx(40.5, abs=0.01)
    chain = "grow", "then", "four.nii"
    assert carried(wide, "--save_field", "all.nii", results=chain).values[20, 1, 1] == pytest.approx(55.5)
    assert read_field("all.nii").map_points([40, 2, 2]) == pytest.approx([55, 2, 2])
    assert carried(wide, "--inverse", results=chain).values[30, 1, 1] == pytest.approx(44.5, abs=0.01)
    there_and_back = carried(wide, results=["grow", "then", "inverse:grow"])
    assert_same(there_and_back, ramp(LINE, offset=0.5), 0.01)


def test_a_linear_transform_then_a_field_agrees_with_itk():
    affine = sitk.Euler3DTransform((10, 20, 30), 0.1, -0.05, 0.2, (1, 2, -1))
    sitk.WriteTransform(affine, "affine.tfm")
    write_field(field_of(waves, OBLIQUE), "warp.nii.gz")
    image, both = image_of(texture, WIDE), sitk.CompositeTransform([affine, sitk_transform("warp.nii.gz")])
    expected = from_sitk(sitk.Resample(to_sitk(image), to_sitk(ramp(OBLIQUE)), both))
    assert_same(carried(image, results=["affine.tfm", "then", "warp.nii.gz"]), expected, 0.05)


@pytest.mark.parametrize("result", ["far.nii", "old"])
def test_where_the_moving_grid_is_unknown_the_inverse_lands_on_a_grid_that_holds_it(result):
    field = constant_field((0, 0, 300), LINE)
    write_field(field, "far.nii")
    stored_result(Path("old"), field, None)
    found = carried(ramp(LINE, 0.3), "--inverse", results=[result])
    assert_same(found, ramp(LINE.reindexed(LINE.shape, (0, 0, 150)), 0.3), 0.01)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.float32])
def test_labels_stay_labels_by_default(dtype):
    choice = np.random.default_rng(0).integers(4, size=OBLIQUE.shape)
    values, edge = torch.tensor([0, 2, 117, 1000], dtype=dtype)[choice], OBLIQUE.voxel_edges_mm[:, 0]
    for name, voxels in (("part", 0.4), ("two", 2)):
        stored_result(Path(name), constant_field(voxels * edge, OBLIQUE), OBLIQUE)
    found = carried(Image(values, OBLIQUE), results=["part"]).values
    assert found.dtype == dtype and found.unique().tolist() == [0, 2, 117, 1000]
    found = carried(Image(values, OBLIQUE), results=["two"]).values
    assert torch.equal(found[:-2], values[2:]) and not found[-2:].any()


def test_uncovered_voxels_are_air_for_ct_and_zero_for_labels_and_dose(breath, phantom):
    grid = breath.moving.grid
    stored_result(Path("up"), constant_field((0, 0, 100), grid), grid)
    ct = Image(breath.moving.values.round().short(), grid)
    dose, labels = Image(ct.values.abs() / 17, grid), Image(phantom.labels(grid).values + 1, grid)
    for image, words, fill in ((ct, (), -1024), (labels, (), 0), (dose, (), 0), (ct, ("--fill", -3024), -3024)):
        found = carried(image, *words, results=["up"]).values
        assert found.dtype == image.values.dtype and found[-20:].unique().tolist() == [fill]


def test_the_values_tell_the_kind(breath, phantom):
    hu, labels = breath.moving.values, phantom.labels(breath.moving.grid).values
    noise = torch.randn(hu.shape, generator=torch.Generator().manual_seed(0))
    blocks = (torch.arange(hu.shape[0])[:, None, None] // 8 * 6 + labels) * (labels > 0)
    examples = {
        "ct": [hu, hu.round().short(), hu.clamp(min=-160, max=240)],
        "labels": [labels, labels > 0, labels * 1.00002, blocks, blocks.float()],
        "other": [(hu + 1100).int(), labels * 1e-3, labels / 2, 300 * noise + 4000 * (labels == 2), hu.abs() / 9],
        None: [(hu.clamp(-1000, 600) / 30 + 40 + noise).to(torch.uint8)],
    }
    found = {kind: [kind_by_content(Image(v, breath.moving.grid)) for v in all] for kind, all in examples.items()}
    assert found == {kind: [kind] * len(all) for kind, all in examples.items()}


def test_a_folder_of_masks_is_carried_into_a_folder_and_lost_labels_are_named():
    Path("masks").mkdir()
    near = image_of(lambda p: 1.0 * (np.linalg.norm(p - (13, 15, 37), axis=-1) < 4), WIDE)
    write_image(near, "masks/near.nii.gz")
    write_image(Image(7 * (torch.arange(30) == 0)[:, None, None].expand(WIDE.shape).short(), WIDE), "masks/far.nii")
    notes = apply("shift", "masks", "1e3")
    assert sorted(path.name for path in Path("1e3").iterdir()) == ["far.nii", "near.nii.gz"]
    inside = OBLIQUE.points_mm()[read_image("1e3/near.nii.gz").values > 0]
    assert inside.mean(0) == pytest.approx([10, 20, 30], abs=0.4)
    assert sum(note.endswith("between its voxels: 7.") for note in notes) == 1


def test_the_names_in_a_label_maps_header_are_kept():
    write_image(Image(torch.full(WIDE.shape, 10, dtype=torch.uint8), WIDE), "in.nii.gz")
    image = nib.load("in.nii.gz")
    table = b'<CaretExtension><LabelTable><Label Key="10">pancreas</Label></LabelTable></CaretExtension>'
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, table))
    nib.save(image, "named.nii.gz")
    apply("shift", "named.nii.gz", "out.nii.gz")
    assert header_names(Path("out.nii.gz")) == ((10, "pancreas"),)
    assert_same(read_image("out.nii.gz"), Image(torch.full(OBLIQUE.shape, 10), OBLIQUE))


def test_a_dose_is_scaled_and_added_to_one_on_the_destination():
    write_image(ramp(centred((30, 30, 30), 2.2), 0.5), "before.nii")
    assert_same(carried(ramp(OTHER), "--scale", 2, "--add", "before.nii"), ramp(OBLIQUE, 2.5, 6), 1e-3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("shift on_fixed.nii out.nii", "matches the fixed scan of shift.*--inverse"),
        ("shift in.nii out.nii --inverse", "matches the moving scan of shift"),
        ("shift far.nii out.nii", "far.nii: it lands wholly outside"),
        ("shift then shift in.nii out.nii", "Cannot chain.*inverse:PATH"),
        ("failed in.nii out.nii", "failed, as they differ.*--force"),
        ("shift in.nii in.nii", "one of the inputs"),
        ("shift in.nii shift/field.nii.gz", "one of the inputs"),
        ("shift in.nii out.png", "end an image's name in"),
        ("shift in.nii far.nii out.nii", "several inputs need a folder"),
        ("shift in.nii on_fixed.nii folder", "on_fixed.nii: it matches"),
        ("shift failed in.nii folder", "it is a result.*then"),
        ("shift missing.nii out.nii", "missing.nii: there is no such file"),
        ("in.nii far.nii out.nii", "in.nii: .*a field has three components"),
        ("shift in.nii", "Expected RESULT"),
        ("shift in.nii out.nii then", "between two results"),
        ("shift --inverse in.nii out.nii", "take no value"),
        ("shift in.nii out.nii --invert", "no option --invert"),
        ("shift in.nii out.nii --kind label", "choose from ct, labels"),
        ("shift in.nii out.nii --kind labels", "in.nii: its values are not whole"),
        ("shift in.nii out.nii --fill air", "must be a number"),
        ("shift in.nii out.nii --spacing_mm 0.001", "beyond the limit"),
        ("shift in.nii out.nii --frame ras", "for landmark files"),
        ("shift in.nii out.nii --moving far.nii", "not on the moving scan's grid"),
        ("shift mask.nii out.nii --fill -1", "whole numbers from 0 to 255"),
        ("shift mask.nii out.nii --scale 2", "taken as labels"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(line, cause):
    stored_result(Path("failed"), constant_field(SHIFT, OBLIQUE), WIDE, "they differ")
    for name, grid in (("in", WIDE), ("on_fixed", OBLIQUE), ("far", centred((5, 5, 5), 1.3, (900, 0, 0)))):
        write_image(ramp(grid), f"{name}.nii")
    write_image(Image(torch.ones(WIDE.shape, dtype=torch.uint8), WIDE), "mask.nii")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(InputError, match=rf"^.*{cause}.*$"):
        command("apply", *line.split())
    assert files() == before


def test_force_uses_a_failed_result_and_an_image_on_the_other_grid():
    stored_result(Path("failed"), constant_field(0.0, OBLIQUE), WIDE, "they differ")
    assert_same(carried(ramp(OBLIQUE), "--force", results=["failed"]), ramp(OBLIQUE))


def test_a_dicom_series_is_carried_only_from_its_own_frame_of_reference():
    grid = centred((24, 24, 20), 2.0, (13, 15, 37))
    own, other = (write_ct(Path(f"series{n}"), ramp(grid, 2), n) for n in (1, 2))
    frame = {"frame_of_reference_uid": read_image(own).source["frame_of_reference_uid"]}
    stored_result(Path("dicom"), constant_field(SHIFT, OBLIQUE), WIDE, moving=frame)
    command("apply", "dicom", own, "out.nrrd", "--kind", "pet")
    assert_same(read_image("out.nrrd"), ramp(OBLIQUE, 2, 6), 0.01)
    with pytest.raises(InputError, match="another DICOM frame of reference than the moving scan"):
        command("apply", "dicom", other, "out.nrrd")


def test_a_result_in_memory_is_carried_and_measured_as_its_folder_is(breath):
    result = slipwarp.register(breath.fixed, breath.moving, "lung", "network")
    result.save("out")
    assert_same(Carrier.open(result).image(breath.moving, "ct"), read_image("out/warped.nii.gz"))
    assert_same(*(Carrier.open(source, inverse=True).image(breath.lungs, "other") for source in (result, "out")), 0.01)
    assert evaluate(result).figures == pytest.approx(evaluate("out", fixed=breath.fixed).figures, abs=0.01)


def test_a_dose_difference_in_centigray_is_not_filled_with_air():
    def difference(p):
        return 30 * (p[..., 0] - 13) * (np.linalg.norm(p - (13, 15, 37), axis=-1) < 12)

    assert kind_by_content(image_of(difference, WIDE)) == "other"


def test_a_dose_to_add_must_reach_the_output_grid():
    write_image(ramp(centred((5, 5, 5), 1.3, (900, 0, 0))), "far.nii")
    with pytest.raises(InputError, match=r"Cannot add far\.nii: all of its dose lies outside"):
        carried(ramp(OTHER), "--add", "far.nii")


def test_an_output_does_not_replace_the_voxels_that_an_inputs_header_names():
    write_image(ramp(WIDE), "a.mhd")
    Path("a.mhd").rename("b.mhd")
    with pytest.raises(InputError, match=r"a\.raw: it is one of the inputs"):
        apply("shift", "b.mhd", "a.mhd")


def test_the_fixed_volume_of_a_4d_file_is_not_carried_as_the_moving_one():
    nib.save(nib.Nifti1Image(np.random.default_rng(0).random((5, 5, 5, 2), np.float32), np.eye(4)), "4d.nii")
    fixed, moving = (read_image("4d.nii", series=n) for n in (0, 1))
    stored_result(Path("phase"), constant_field(0.0, fixed.grid), moving.grid, fixed=fixed.source, moving=moving.source)
    apply("phase", "4d.nii", "out.nii", series="1")
    assert_same(read_image("out.nii"), moving)
    with pytest.raises(InputError, match="matches the fixed scan"):
        apply("phase", "4d.nii", "out.nii", series="0")
