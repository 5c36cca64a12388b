import numpy as np
import pytest

from slipwarp.data.points import read_points, read_wall
from slipwarp.errors import InputError
from slipwarp.geometry import Grid

POINTS = [[1.5, -2.0, 30.25], [4.0, 5.5, -6.0]]


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "points.csv").write_bytes(text.encode())
        return tmp_path / "points.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,30.25\n4,5.5,-6",
        "\ufeffx,y,z\r\n1.5,-2,30.25\r\n,,\r\n\r\n4,5.5,-6\r\n",
        "X;Y;Z\n1,5;-2;30,25\n4;5,5;-6\n",
        '"1,5",-2,"30,25"\n4,"5,5",-6\n',
        "1,5 -2 30,25\n4 5,5 -6\n",
        "1.5\t-2\t30.25\t\n4\t5.5\t-6\t\n",
        "#X\tY\tZ\n  1.5  -2  30.25\n4 5.5 -6e0\n",
        "z y x\n30.25\t-2\t1.5\n-6\t5.5\t4\n",
        "x (mm) y (mm) z (mm)\n1.5 -2 30.25\n4 5.5 -6\n",
        "Patient 7, inhale\n\nindex,z_mm,y_mm,x_mm,name\n1,30.25,-2,1.5,apex\n2,-6,5.5,4,base\n",
        "apex,1.5,-2,30.25\n# checked\nbase,4,5.5,-6\n",
        "name,x,y,z\n-,[mm],[mm],[mm]\na,1.5,-2,30.25\nb,4,5.5,-6\n",
        "point\n2\n1.5 -2 30.25\n4 5.5 -6\n",
        "label,l,p,s\na,1.5,-2,30.25\nb,4,5.5,-6\n",
    ],
)
def test_every_spelling_of_a_table_gives_the_same_points(table, text):
    assert read_points(table(text)).tolist() == POINTS


@pytest.mark.parametrize("head", ["r,a,s", "x_RAS,y_RAS,z_RAS", "# RAS", "# CoordinateSystem = 0\nx,y,z"])
def test_points_said_to_be_ras_become_lps(table, head):
    assert read_points(table(f"{head}\n-1.5,2,30.25\n-4,-5.5,-6\n")).tolist() == POINTS


def test_a_first_column_that_counts_the_rows_is_not_x(table):
    assert read_points(table("1,7,8,9\n2,4,5,6\n3,0,1,2\n")).tolist() == [[7, 8, 9], [4, 5, 6], [0, 1, 2]]


def test_voxel_indices_are_placed_by_the_grid(table):
    grid = Grid.regular((9, 9, 9), (1, 2, 3), (10, 20, 30), np.diag([1, 1, -1]))
    assert read_points(table("1 1 1\n2 3 4\n"), grid, first_index=1).tolist() == [[10, 20, 30], [11, 24, 21]]
    with pytest.raises(InputError, match="says 'mm'"):
        read_points(table("x_mm,y_mm,z_mm\n1,1,1\n"), grid)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line holds three numbers"),
        ("x,y,z\n1,2,3\n4,,6\n", "line 3 has nothing for y"),
        ("nan,2,3\n4,5,6\n", "line 1 has 'nan' for x"),
        ("1,2,3\n#N/A,#N/A,#N/A\n", "line 2 has '#N/A' for x"),
        ("1,5,2,5,3,5\n", "line 1 holds 6 numbers"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 cells, not 3"),
        ("12;40;-1,204\n", "decimals or thousands"),
        ("i,j,k\n1,2,3\n", "says 'voxel'"),
        ("index\n1\n1 2 3\n", "says 'index'"),
        ("x [cm],y [cm],z [cm]\n1,2,3\n", "says 'cm'"),
        ("x,y,z,unit\n1,2,3,voxel\n", "says 'voxel'"),
        ("x,y,z\ncm,cm,cm\n1,2,3\n", "says 'cm'"),
        ("name,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3 says 'total'"),
        ("1\n1 2 3\n", "says 'index'"),
        ("slice,row,column\n1,2,3\n", "line 1 does not name the columns"),
        ("x1,y1,z1,x2,y2,z2\n1,2,3,4,5,6\n", "names an axis twice"),
    ],
)
def test_an_unusable_table_is_refused_in_one_line(table, text, cause):
    with pytest.raises(InputError, match=rf"^Cannot use .*points\.csv: .*{cause}.*$"):
        read_points(table(text))


def test_a_further_column_marks_wall_points(table):
    assert read_wall(table("1,2,3,inner\n4,5,6,Wall\n7,8,9\n")).tolist() == [False, True, False]
    assert read_wall(table("1,2,3,\n")) is None
