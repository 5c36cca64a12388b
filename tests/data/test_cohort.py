import json
import pickle

import nibabel as nib
import numpy as np
import pytest

from slipwarp.data.cohort import Patient, find_patients, split_patients
from slipwarp.data.layouts.creatis import CreatisScan
from slipwarp.errors import InputError


def make(root, files):
    """Text as it is, numbers as a NIfTI volume of 2 mm voxels in RAS, and anything else as JSON."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            nib.save(nib.Nifti1Image(np.full((2, 2, 2), content, np.int16), np.diag([2, 2, 2, 1])), path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def outline(patients):
    return [(patient.name, [scan.name for scan in patient.scans]) for patient in patients]


def label(scan):
    return scan.labels().values.unique().item()


def test_patients_and_phases_come_in_natural_order_without_strays(tmp_path):
    scans = ["case10/a.NII.GZ", "case2/t10.mha", "case2/t5.nrrd", "case2/t0.nii"]
    strays = ["case2/._t0.nii", "case2/t0_mask.nii", "case2/notes.txt", ".trash/a.nii", "docs/a.pdf"]
    patients = find_patients(make(tmp_path, scans + strays))
    assert outline(patients) == [("case2", ["t0", "t5", "t10"]), ("case10", ["a"])]
    assert [pair.name for pair in patients[0].pairs] == ["case2-t0-t5", "case2-t0-t10"]
    assert patients[1].pairs == ()


def test_companions_beside_a_scan_are_read_after_pickling(tmp_path):
    files = {"p/a.nii": -700, "p/b.nii": 0, "p/a_labels.nii.gz": 9, "p/a.CSV": "1,2,3,wall", "p/b.csv": "4,5,6"}
    (pair,) = pickle.loads(pickle.dumps(find_patients(make(tmp_path, files), {"liver": 9})))[0].pairs
    assert pair.fixed.image().values.unique().item() == -700
    assert (label(pair.fixed), pair.moving.has_labels, pair.moving.labels()) == (2, False, None)
    assert np.array(pair.landmarks()).tolist() == [[[1, 2, 3]], [[4, 5, 6]]]
    assert pair.wall().tolist() == [True]


def test_unequal_landmark_counts_name_both_files(tmp_path):
    make(tmp_path, {"p/a.nii": "", "p/b.nii": "", "p/a.csv": "1,2,3\n4,5,6", "p/b.csv": "1,2,3"})
    with pytest.raises(InputError, match=r"a\.csv has 2 points and .*b\.csv has 1"):
        find_patients(tmp_path)[0].pairs[0].landmarks()


def test_each_scan_of_a_flat_folder_is_a_patient(tmp_path):
    make(tmp_path, ["a.nii.gz", "a_labels.nii.gz", "b.mhd", "b.raw"])
    assert outline(find_patients(tmp_path)) == [("a", ["a"]), ("b", ["b"])]
    assert find_patients(str(tmp_path / "a.nii.gz"))[0].scans[0].has_labels


def test_dicom_folders_are_phases_with_or_without_a_suffix(tmp_path):
    mark = "\0" * 128 + "DICM"
    make(tmp_path, {"p/00/1.DCM": "", "p/00/2.DCM": "", "p/50/IM1": mark, "p/50/IM2": mark})
    assert outline(find_patients(tmp_path)) == [("p", ["00", "50"])]
    assert outline(find_patients(tmp_path / "p/50")) == [("50", ["50"])]


def test_namesakes_stay_apart_and_a_repeated_source_counts_once(tmp_path):
    make(tmp_path, ["east/p/a.nii", "west/p/a.nii"])
    patients = find_patients([tmp_path / "east", tmp_path / "west", tmp_path / "east"])
    assert outline(patients) == [("east-p", ["a"]), ("west-p", ["a"])]


def test_cases_linked_by_a_scan_are_one_patient(tmp_path):
    cases = [{"name": a + b, "fixed": f"{a}.nii", "moving": f"{b}.nii"} for a, b in ("ab", "cd", "ef", "bc")]
    cases[0]["organs"] = ["liver"]
    make(tmp_path, {f"{name}.nii": "" for name in "abcdef"} | {"cases.json": cases})
    patients = find_patients(tmp_path / "cases.json")
    assert outline(patients) == [("ab", list("abcd")), ("ef", list("ef"))]
    assert [(pair.name, pair.organs) for pair in patients[0].pairs] == [("ab", ("liver",)), ("cd", None), ("bc", None)]


def test_a_datalist_names_its_own_labels(tmp_path):
    datalist = {
        "labels": {"0": "background", "1": "spleen"},
        "training": [{"image": "./imagesTr/a.nii", "label": "./labelsTr/a.nii"}],
        "validation": [{"fixed_image": "b.nii", "moving_image": "c.nii"}],
    }
    make(tmp_path, {"dataset.json": datalist, "imagesTr/a.nii": 0, "labelsTr/a.nii": 1, "b.nii": 0, "c.nii": 0})
    patients = find_patients(tmp_path)
    assert outline(patients) == [("a", ["a"]), ("b-c", ["b", "c"])]
    assert label(patients[0].scans[0]) == 5


def test_learn2reg_pairs_take_their_own_keypoints_in_millimetres(tmp_path):
    a, b, c, other = scans = [f"./imagesTr/T_{name}.nii" for name in ("01_0000", "01_0001", "01_0002", "02_0000")]
    task = {
        "labels": {"0": {"1": "right kidney"}},
        "training": [{"image": scan} for scan in scans],
        "training_paired_images": [{"fixed": b, "moving": a}],
        "registration_val": [{"fixed": c, "moving": a}],
        "registration_test": [{"fixed": "./imagesTs/withheld.nii", "moving": other}],
    }
    files = dict.fromkeys(scans, 0) | {"T_dataset.json": task, "labelsTr/T_01_0000.nii": 1, "labelsTr/T_01_0001.nii": 1}
    files |= {f"keypoints0{n}Tr/T_01_000{m}.csv": f"{n},{m},1" for n in (1, 2) for m in (0, n)}
    first, second = find_patients(make(tmp_path, files))
    assert outline([first, second]) == [("T_01", ["T_01_0000", "T_01_0001", "T_01_0002"]), ("T_02", ["T_02_0000"])]
    assert [np.ravel(pair.landmarks()).tolist() for pair in first.pairs] == [
        [-2, -2, 2, -2, 0, 2],
        [-4, -4, 2, -4, 0, 2],
    ]
    assert label(first.scans[0]) == 3
    with pytest.raises(InputError, match="does not name its labels"):
        first.scans[1].labels()


def test_a_dirlab_point_lies_on_its_voxel_and_slices_run_downwards(tmp_path):
    make(tmp_path, {"Case1Pack/Images/case1_T00_s.img": "", "Case1Pack/Sampled4D/case1_4D-75_T00.txt": "3\t2\t5\t\n"})
    stored = np.full((94, 256, 256), -2000, "<i2")
    stored[4, 1, 2] = 1064
    stored.tofile(tmp_path / "Case1Pack/Images/case1_T00_s.img")
    (scan,) = pickle.loads(pickle.dumps(find_patients(tmp_path)))[0].scans
    image = scan.image()
    assert (image.values[2, 1, 4], image.values[0, 0, 0]) == (40, -1024)
    np.testing.assert_allclose(scan.points(), [[1.94, 0.97, -10]])
    np.testing.assert_allclose(image.grid.to_index(scan.points()), [[2, 1, 4]])


@pytest.mark.parametrize(
    ("case", "image", "extreme"),
    [("case2", "-ssm", "ExtremePhases/Case2_300"), ("case8", "", "extremePhases/case8_dirLab300")],
)
def test_dirlab_scores_the_extreme_phases_on_their_own_points(tmp_path, case, image, extreme):
    files = {f"Pack/Images/{case}_T{n}0{image}.img": "" for n in (0, 1, 5, 6)}
    files |= {f"Pack/Sampled4D/{case}_4D-75_T{n}0.txt": "1 1 1\n" * 75 for n in (0, 1, 5)}
    files |= {f"Pack/{extreme}_T{n}0_xyz.txt": "1 1 1\n" * 300 for n in (0, 5)}
    (patient,) = find_patients(make(tmp_path, files))
    assert outline([patient]) == [(case, ["T00", "T10", "T50", "T60"])]
    assert [(pair.moving.name, len(pair.landmarks()[0])) for pair in patient.pairs] == [("T10", 75), ("T50", 300)]
    with pytest.raises(InputError, match="has 0 bytes"):
        patient.scans[0].image()


def test_copd_fixes_the_inhale_scan(tmp_path):
    files = {f"copd10/copd10/copd10_{phase}BHCT.img": "" for phase in "ie"}
    files |= {f"copd10/copd10/copd10_300_{phase}BH_xyz_r1.txt": f"2 1 {z}" for phase, z in (("i", 3), ("e", 2))}
    (pair,) = find_patients(make(tmp_path, files))[0].pairs
    assert pair.name == "copd10-iBH-eBH"
    np.testing.assert_allclose(pair.landmarks(), [[[0.742, 0, -5]], [[0.742, 0, -2.5]]])


def test_popi_fixes_phase_ten_and_drops_the_last_point(tmp_path):
    files = {f"Images/{n}0-P.mhd": "" for n in (0, 1, 6)} | {"Masks/00-air-body-lungs.mhd": ""}
    files |= {f"Landmarks/{n}0-Landmarks.pts": "#X Y Z\n" + "1 2 3\n" * 40 + "9 9 9\n" for n in (0, 1, 6)}
    (patient,) = find_patients(make(tmp_path, files))
    assert [pair.name for pair in patient.pairs] == ["popi-10-00", "popi-10-60"]
    assert patient.pairs[1].landmarks()[1].tolist() == [[1, 2, 3]] * 40


def test_creatis_pairs_are_the_phases_with_points(tmp_path):
    files = {f"{name}/mhd/{n}0.mhd": "" for name in ("bl", "gt") for n in (0, 1, 5)}
    patients = find_patients(make(tmp_path, files | {"gt/pts/00.pts": "1 2 3", "gt/pts/50.pts": "1 2 4"}))
    assert outline(patients) == [("bl", ["00", "10", "50"]), ("gt", ["00", "10", "50"])]
    assert [np.ravel(pair.landmarks()).tolist() for pair in patients[1].pairs] == [[1, 2, 3, 1, 2, 4]]


@pytest.mark.parametrize("stored", [-1000, 24])
def test_creatis_air_is_in_hu_with_or_without_an_offset(tmp_path, stored):
    assert CreatisScan("00", make(tmp_path, {"a.nii": stored}) / "a.nii").image().values.unique().item() == -1000


def test_totalsegmentator_subjects_have_one_labelled_scan(tmp_path):
    make(tmp_path, {"meta.csv": "", "s0001/ct.nii.gz": 0, "s0001/segmentations/pancreas.nii.gz": 1})
    for source in (tmp_path, tmp_path / "s0001"):
        assert outline(patients := find_patients(source)) == [("s0001", ["ct"])]
        assert label(patients[0].scans[0]) == 4


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        (["notes.txt"], ".", "no scans were found; expected are NIfTI"),
        ([], "gone", "no such file"),
        (["p/a.nii", "p/a.mha"], ".", "two scans of one name"),
        (["images/a.nii", "images/b.nii"], ".", "does not look like one patient"),
        (["imagesTr/a.nii"], ".", "no dataset.json"),
        ({"a.json": "[\n{"}, "a.json", "line 2 is not valid JSON"),
        ({"a.json": {"scans": []}}, "a.json", "neither a list of cases"),
        ({"a.json": [{"fixed": "a.nii"}]}, "a.json", "lists a.nii, and there is no"),
        ({"a.json": [{"fixed": "a.nii"}], "a.nii": ""}, "a.json", "names no 'moving' scan"),
    ],
)
def test_an_unusable_source_is_refused_in_one_line(tmp_path, files, source, cause):
    with pytest.raises(InputError, match=f"^Cannot use .*{tmp_path.name}.*{cause}.*$"):
        find_patients(make(tmp_path, files) / source)


@pytest.mark.parametrize("label_values", ["v2", {"liver": 0}, {"liver": "1"}, {}])
def test_malformed_label_values_are_refused_before_any_reading(tmp_path, label_values):
    with pytest.raises(InputError, match="label values"):
        find_patients(tmp_path, label_values)


PATIENTS = [Patient(name, ()) for name in "abcde"]


@pytest.mark.parametrize(("held_out", "names"), [(0, ""), (2, "de"), (0.4, "de"), (0.01, "e"), (["c", "a"], "ac")])
def test_a_split_puts_each_patient_on_one_side(held_out, names):
    training, validation = split_patients(PATIENTS, held_out)
    assert [patient.name for patient in validation] == list(names)
    assert training == [patient for patient in PATIENTS if patient.name not in names]


@pytest.mark.parametrize(
    ("held_out", "cause"), [(5, "none to train"), (7, "none to train"), (["z"], "hold out z"), (-1, "-1"), (1.0, "1.0")]
)
def test_an_impossible_split_is_refused(held_out, cause):
    with pytest.raises(InputError, match=cause):
        split_patients(PATIENTS, held_out)
