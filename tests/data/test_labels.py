import nibabel as nib
import numpy as np
import pytest

from slipwarp.data.labels import read_labels
from slipwarp.data.layouts.totalsegmentator_classes import VERSIONS
from slipwarp.errors import InputError


def write(path, values, names=None, dtype=np.uint8):
    image = nib.Nifti1Image(np.tile(np.array(values, dtype)[:, None, None], (1, 2, 2)), np.eye(4))
    if names:
        rows = "".join(f'<Label Key="{key}"><![CDATA[{name}]]></Label>' for key, name in names.items())
        xml = f'<?xml version="1.0"?> <CaretExtension><LabelTable>{rows}</LabelTable></CaretExtension>\n  '
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, xml.encode()))
    nib.save(image, path)
    return path


def row(*args, **options):
    return read_labels(*args, **options).values[:, 0, 0].tolist()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.nii.gz"


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_labels_follow_the_order_of_the_organs_asked_for(path, dtype):
    write(path, range(8), dtype=dtype)
    assert row(path) == [0, 1, 2, 3, 4, 5, 0, 0]
    assert row(path, ["spleen", "urinary_bladder", "Lungs"]) == [0, 3, 0, 0, 0, 1, 0, 0]


def test_a_mapping_gives_an_organ_one_value_or_several(path):
    assert row(write(path, [1, 2, 9, 200]), ["liver", "tumour"], {"liver": [1, 200], "tumour": 9}) == [1, 0, 2, 1]


def test_value_ten_is_pancreas_in_v1_and_lung_in_v2(path):
    write(path, [1, 2, 3, 5, 7, 10, 14, 17, 23])
    assert row(path, label_values="totalsegmentator_v1") == [5, 3, 3, 2, 0, 4, 1, 1, 0]
    assert row(path, label_values="totalsegmentator_v2") == [5, 3, 3, 2, 4, 1, 1, 0, 3]


def test_the_class_tables_keep_totalsegmentators_numbers():
    v1, v2 = VERSIONS.values()
    assert (len(v1), len(v2)) == (104, 117)
    assert [v1[n - 1] for n in (41, 58, 90)] == ["vertebrae_C1", "rib_left_1", "hip_left"]
    assert [v2[n - 1] for n in (21, 51, 77, 92)] == ["urinary_bladder", "heart", "hip_left", "rib_left_1"]


def test_names_in_the_header_outrank_a_stated_version(path):
    write(path, [1, 2, 3, 4], {1: "hip_left", 2: "hip_implant", 3: "hip_right", 4: "lung_middle_lobe_right"})
    assert row(path, ["hip", "lung"], "totalsegmentator_v1") == [1, 0, 1, 2]


def test_values_that_only_v2_has_identify_it(path):
    assert row(write(path, [*range(1, 12), 117])) == [5, 3, 3, 0, 2, 0, 4, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("values", [[1, 5, 10], [1, 2, 3, 5, 5, 5, 5, 5]])
def test_an_unnamed_totalsegmentator_map_is_not_read_as_the_default(path, values):
    with pytest.raises(InputError, match=r"labels\.nii\.gz.*totalsegmentator_v1"):
        read_labels(write(path, values))


def test_a_folder_of_masks_is_collected_by_organ(tmp_path):
    for index, name in enumerate(["kidney_left", "kidney_right", "lung_upper_lobe_left", "aorta"]):
        write(tmp_path / f"{name}.nii.gz", np.arange(4) == index)
    assert row(tmp_path) == [3, 3, 1, 0]
    assert row(tmp_path, ["liver"]) == [0, 0, 0, 0]


def test_a_misspelt_organ_is_refused(path):
    with pytest.raises(InputError, match="names no 'livre'"):
        read_labels(write(path, [0, 2]), ["livre"])


@pytest.mark.parametrize("values", [[0, 0.5], [-1000, 40]])
def test_probabilities_and_scans_are_not_label_maps(path, values):
    with pytest.raises(InputError, match="not a label map"):
        read_labels(write(path, values, dtype=np.float32))
