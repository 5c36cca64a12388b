import codecs
import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipwarp import InputError
from slipwarp.batching.jobs import read_jobs
from slipwarp.data.cohort import find_patients
from slipwarp.data.names import file_name

EXPECTED = [("001", {"name": "001", "fixed": "é 1.nii", "moving": "b.nii"})]


def read(folder, content, name="pairs.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_jobs(folder / name)


@pytest.mark.parametrize(
    "text",
    [
        "name,fixed,moving\n001,é 1.nii,b.nii\n",
        "name;fixed;moving\r\n001;é 1.nii;b.nii",
        "name\tfixed\tmoving\r001\té 1.nii\tb.nii\r",
        '\ufeff"name","fixed","moving"\n"001","é 1.nii","b.nii"\n',
        "sep=;\nFixed and moving scans, 2024;;\n\n;;\nNAME;Fixed;MOVING\n;;\n001;é 1.nii;b.nii\n\n;;\n",
        "Moving Image, Notes, Case ID, FixedPath, Fixed mask,\nb.nii , x, 001,  é 1.nii,,\n",
        '# name,fixed,moving,notes\n# a remark\n001,é 1.nii,b.nii,"two\nlines"\nname,fixed,moving,notes\n',
    ],
)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(text, tmp_path):
    assert [(job.name, job.entry.cells) for job in read(tmp_path, text)] == EXPECTED


@pytest.mark.parametrize("wrap", [list, lambda pairs: {"pairs": pairs}])
def test_json_takes_the_same_columns(wrap, tmp_path):
    content = json.dumps(wrap([{"Name": "001", "fixed_image": "é 1.nii", "moving": "b.nii", "initial": None}]))
    assert [(job.name, job.entry.cells) for job in read(tmp_path, content, "pairs.JSON")] == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.nii,b.nii\n", "no line names the columns 'fixed' and 'moving'"),
        ("fixed,moving\n\n", "lists no pair"),
        ("fixed,moving,fixed_maks\na,b,c\n", "column 'fixed_maks'; if that means 'fixed_mask'"),
        ("fixed,moving,Fixed\na,b,c\n", "line 1 names the column 'fixed' twice"),
        ("name,fixed,moving\nA/1,a,b\n\na_1,c,d\n", "line 2 and line 4 would share the folder"),
        ('fixed,moving\n"a,b\nc,d\ne,f\n', "a quote may be missing"),
        (codecs.BOM_UTF16_LE + "fixed\tmoving".encode("utf-16-le"), "save it as 'CSV UTF-8'"),
    ],
)
def test_a_list_that_is_unclear_is_refused_with_its_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=f"pairs.csv: .*{cause}"):
        read(tmp_path, content)


def test_a_row_that_a_stray_separator_has_shifted_is_not_used(tmp_path):
    (job,) = read(tmp_path, "name,fixed,moving\nSmith, J,a.nii,b.nii\n")
    with pytest.raises(InputError, match=r"line 2 of .*more cells than the header"):
        job.files(False)


def test_a_series_number_may_have_become_a_decimal(tmp_path):
    (job,) = read(tmp_path, "fixed;moving;fixed_series;moving_series\na;b;4,0;1.2.840.0\n")
    assert job.series() == {"fixed_series": "4", "moving_series": "1.2.840.0"}


def test_pairs_without_names_are_told_apart_by_their_folders():
    assert [job.name for job in read_jobs([("x/a.nii.gz", "x/b.mha")])] == ["a-b"]
    pairs = [("d/p1/in.nii", "d/p1/ex.nii"), ("d\\p2\\in.nii", "d\\p2\\ex.nii"), ("d/p1/in.nii", "d/p1/ex.nii")]
    assert [job.name for job in read_jobs(pairs)] == ["p1_in-p1_ex", "p2_in-p2_ex", "p1_in-p1_ex-2"]


@given(st.text("./\\ :a\0é~", min_size=1, max_size=300))
def test_any_name_becomes_one_visible_entry_of_the_folder(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("names")
    (folder / file_name(name)).mkdir()
    assert [path.name[0] != "." and not any(path.iterdir()) for path in folder.iterdir()] == [True]


@given(st.lists(st.text("ab,;\t\"' é", min_size=1).filter(str.strip), min_size=2, max_size=2), st.sampled_from(",;\t"))
def test_paths_survive_any_separator_and_quoting(tmp_path_factory, paths, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([["fixed", "moving"], paths])
    (job,) = read(tmp_path_factory.mktemp("quoted"), text.getvalue())
    assert job.entry.cells == {"fixed": paths[0].strip(), "moving": paths[1].strip()} and job.entry.fault is None


def test_a_table_of_pairs_is_a_dataset_too(tmp_path):
    for name in ("a.nii", "b.nii"):
        (tmp_path / name).touch()
    (tmp_path / "cases.csv").write_text("Case;Fixed;Moving;Organs\np1;a.nii;b.nii;liver, kidney\n")
    (pair,) = find_patients(tmp_path / "cases.csv")[0].pairs
    assert (pair.name, pair.moving.path, pair.organs) == ("p1", tmp_path / "b.nii", ("liver", "kidney"))
