import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tests.grids import OBLIQUE, SHIFT, WIDE, constant_field, field_of, image_of, texture, waves
from tests.results import command, stored_result

from slipwarp.applying import apply
from slipwarp.data import write_field, write_image
from slipwarp.data.points import Landmarks, read_points
from slipwarp.errors import InputError
from slipwarp.exports import export
from slipwarp.geometry import Grid

COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
FCSV = "# Markups fiducial file version = 5.2\n{}# columns = " + COLUMNS + "\n"
FCSV_ROW = '1,{},0,0,0,1,1,1,0,"apex, left",wall,,2,0\n'


def carried(text, *words, name="in.csv", output=None, result="shift"):
    Path(name).write_bytes(text.encode())
    output = output or name.replace("in", "out", 1)
    command("apply", result, name, output, *words)
    return Path(output).read_bytes().decode()


def test_points_go_from_moving_to_fixed_and_with_inverse_back():
    assert carried("x,y,z\n13,15,37\n") == "x,y,z\n10.0000,20.0000,30.0000\n"
    assert carried("x,y,z\n10,20,30\n", "--inverse") == "x,y,z\n13.0000,15.0000,37.0000\n"
    assert carried("-10,-20,30", "--inverse", "--frame", "RAS") == "-13.0000,-15.0000,37.0000"


@pytest.mark.parametrize(
    ("name", "template", "before", "after"),
    [
        (
            "in.csv",
            "\ufeffPatient 7\r\n\r\nname;Z;Y;X;n\r\né;{};007\r\n;;;;\r\n",
            "30,0;20;10",
            "37,0000;15,0000;13,0000",
        ),
        ("in.csv", 'r,a,s,label\n{},"a, b"\n', "-10,-20,30", "-13.0000,-15.0000,37.0000"),
        ("in.tsv", "x\ty\tz\tgroup\n{}\twall\n# checked\n", "10\t20\t30", "13.0000\t15.0000\t37.0000"),
        ("in.pts", "#X Y Z\n{}\n", "10  20 30", "13.0000 15.0000 37.0000"),
        ("in.txt", "point\n1\n{}\n", "10 20 30", "13.0000 15.0000 37.0000"),
        ("in.fcsv", FCSV.format("# CoordinateSystem = LPS\n") + FCSV_ROW, "10,20,30", "13.0000,15.0000,37.0000"),
        ("in.fcsv", FCSV.format("# CoordinateSystem = 1\n") + FCSV_ROW, "10,20,30", "13.0000,15.0000,37.0000"),
        ("in.FCSV", FCSV.format("# CoordinateSystem = 0\n") + FCSV_ROW, "-10,-20,30", "-13.0000,-15.0000,37.0000"),
    ],
)
def test_only_the_coordinates_of_a_file_change(name, template, before, after):
    assert carried(template.format(before), "--inverse", name=name) == template.format(after)


def test_each_markup_keeps_its_frame_and_unit_and_an_unplaced_point_stays():
    def document(first, second, measurement):
        points = [{"label": "a", "position": first}, {"position": [0, 0, 0], "positionStatus": "undefined"}]
        line = {"type": "Line", "coordinateUnits": "um", "controlPoints": [{"position": second}]}
        fiducials = {"type": "Fiducial", "coordinateSystem": "RAS", "controlPoints": points, "display": {"size": 3}}
        return {"markups": [fiducials, line | {"measurements": [measurement]}]}

    given = document([-10, -20, 30], [1e4, 2e4, 3e4], {"name": "length", "value": 4})
    found = json.loads(carried(json.dumps(given), "--inverse", name="in.mrk.json"))
    assert found == document([-13, -15, 37], [13e3, 15e3, 37e3], {"name": "length"})


def test_the_outputs_name_converts_to_markups_or_to_a_table_whose_text_stays_text():
    text = carried("name,r,a,s,group\n=A1,-10,-20,30,wall\n", "--inverse", output="out.mrk.json")
    (markup,) = json.loads(text)["markups"]
    assert markup["coordinateSystem"] == "LPS"
    assert markup["controlPoints"] == [{"label": "=A1", "description": "wall", "position": [13, 15, 37]}]
    table = carried(text, name="in.mrk.json", output="back.csv")
    assert table.splitlines()[1] == "'=A1,10.0000,20.0000,30.0000,wall"
    assert read_points("back.csv").tolist() == [[10, 20, 30]]


@pytest.mark.parametrize(
    ("head", "frame", "before", "after"),
    [
        ("index\n1\n", None, "2 3 4", [2, 1, 1]),
        ("1\n", None, "2 3 4", [2, 1, 1]),
        ("", "index0", "2,3,4", [2, 1, 1]),
        ("i j k\n", "index1", "3 4 5", [3, 2, 2]),
        ("", "index1_flipped", "3\t4\t6", [3, 2, 7]),
    ],
)
def test_voxel_indices_of_one_scan_become_those_of_the_other(head, frame, before, after):
    fixed, moving = Grid.regular((10, 10, 10), 2.0), Grid.regular((8, 8, 8), 4.0, (-1, -3, 11))
    stored_result(Path("grids"), constant_field(SHIFT, fixed), moving)
    text = carried(head + before, "--inverse", *["--frame", frame] * bool(frame), name="in.txt", result="grids")
    assert text.startswith(head)
    assert [float(cell) for cell in text.removeprefix(head).replace(",", " ").split()] == after


def test_points_cross_a_sliding_surface_and_return():
    grid = Grid.regular((16, 6, 24), 1.5)
    stored_result(Path("slide"), field_of(lambda p: np.sign(p[..., :1] - 11.25) * [0, 0, 4], grid), grid)
    there = carried("x,y,z\n8.2,3,15\n14.3,3,15\n", "--inverse", result="slide")
    assert read_points("out.csv").tolist() == [[8.2, 3, 11], [14.3, 3, 19]]
    carried(there, result="slide")
    assert_allclose(read_points("out.csv"), [[8.2, 3, 15], [14.3, 3, 15]], atol=0.01)


@pytest.mark.skipif(not shutil.which("transformix"), reason="elastix is not installed.")
def test_transformix_maps_an_elastix_list_alike_and_its_output_is_read():
    field = field_of(waves, OBLIQUE)
    stored_result(Path("waves"), field, WIDE)
    write_image(image_of(texture, OBLIQUE), "waves/warped.nii.gz")
    export("waves", "parameters.txt")
    carried("point\n2\n10 20 30\n11.5 19 27\n", "--inverse", name="in.txt", result="waves")
    subprocess.run(["transformix", "-def", "in.txt", "-tp", "parameters.txt", "-out", "."], check=True)
    assert_allclose(read_points("outputpoints.txt"), read_points("out.txt"), atol=1e-3)
    apply("waves", "outputpoints.txt", "back.txt")
    assert_allclose(Landmarks.read("back.txt").points_mm, read_points("in.txt"), atol=0.01)


@pytest.mark.parametrize(
    ("name", "text", "words", "cause"),
    [
        ("in.csv", "label,x,y,z\na,10,20,30\nb,10,20,300\n", "", r"point 2 \('b'\) of 2 lies outside the fixed scan"),
        ("in.csv", "x,y,z\n-10,-20,30\n", "", "as RAS all would lie inside"),
        ("in.csv", "3.5,4.25,5\n", "", "could be millimetres or voxel indices"),
        ("in.csv", "x,y,z\n" + "3,4,5\n" * 5, "", "could be millimetres or voxel indices"),
        ("in.csv", "i,j,k\n3,4,5\n", "", "not where the count starts"),
        ("in.csv", "r,a,s\n-10,-20,30\n", "--frame lps", "says 'ras', which contradicts"),
        ("in.csv", "x_mm,y_mm,z_mm\n3,4,5\n", "--frame index0", "says 'mm', which contradicts"),
        ("in.csv", "x,y,z\n10,20,30\n", "--frame voxel", "choose from lps"),
        ("in.csv", "x,y,z\n10,20,30\n", "--kind ct", "for images"),
        ("in.txt", "point\n3\n10 20 30\n", "", "promises 3 points, and 1 follow"),
        ("in.fcsv", FCSV.format("") + FCSV_ROW.format("10,20,30"), "", "does not state its CoordinateSystem"),
        ("in.fcsv", FCSV.format("") + FCSV_ROW.format("10,,30"), "--frame lps", "line 3 has nothing for y"),
        ("in.json", '{"markups": [{"type": "ROI", "controlPoints": [{}]}]}', "", "ROI markup"),
        ("in.json", '{"markups": [{"controlPoints": [{"position": [1, 2]}]}]}', "", "point 1 has the position"),
        ("in.json", "[1, 2, 3]", "", "no 3D Slicer markups"),
        ("in.json", '{"markups": [', "", "not valid JSON"),
    ],
)
def test_frames_are_not_guessed_and_wrong_points_are_named(name, text, words, cause):
    with pytest.raises(InputError, match=rf"^.*{cause}.*$"):
        carried(text, "--inverse", *words.split(), name=name)
    assert not list(Path().glob("out*"))


def test_a_point_whose_partner_lies_beyond_the_field_is_carried_only_by_force(capsys):
    with pytest.raises(InputError, match="point 1 of 1 lies outside the registered region"):
        carried("x,y,z\n28,15,37\n")
    assert carried("x,y,z\n28,15,37\n", "--force") == "x,y,z\n25.0000,20.0000,30.0000\n"
    assert "point 1 of 1 lies outside" in capsys.readouterr().out


def test_indices_need_a_grid_that_is_the_files_own():
    write_field(constant_field(SHIFT, OBLIQUE), "bare.nii")
    stored_result(Path("tilted"), constant_field(SHIFT, OBLIQUE), WIDE, fixed={"resampled": "it was sheared"})
    for result, cause in (("bare.nii", "name it with --fixed or --moving"), ("tilted", "resampled as it was sheared")):
        with pytest.raises(InputError, match=cause):
            carried("index\n1\n2 3 4\n", "--inverse", name="in.txt", result=result)
    for name, grid in (("fixed.nii", OBLIQUE), ("moving.nii", WIDE)):
        write_image(image_of(texture, grid), name)
    apply("bare.nii", "in.txt", "out.txt", inverse=True, fixed="fixed.nii", moving="moving.nii")
    assert_allclose(np.loadtxt("out.txt", skiprows=2), WIDE.to_index(OBLIQUE.to_world([2, 3, 4]) + SHIFT), atol=1e-3)
