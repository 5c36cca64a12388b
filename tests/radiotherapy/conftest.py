import numpy as np
import pytest
from tests.dicom_objects import write_ct
from tests.grids import centred, field_of, image_of, texture

from slipwarp.data import read_image
from slipwarp.data.stored import described
from slipwarp.radiotherapy import Route

START = centred((64, 60, 30), (1.2, 1.3, 2.0), (0, 0, 1))  # Its slices lie at even heights.
END = centred((70, 72, 29), (1.1, 1.0, 2.0), (2, -1, 2))


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """The files of these tests lie on scan 1 and go to scan 2."""
    folder = tmp_path_factory.mktemp("scans")
    return [write_ct(folder / f"ct{n}", image_of(texture, grid), n) for n, grid in enumerate((START, END), 1)]


@pytest.fixture(scope="module")
def route(scans):
    """A route along the vectors of a function of the destination's points, or along one vector."""

    def along(vectors=(0, 0, 0), start=scans[0], end=scans[1]):
        source, target = read_image(start), read_image(end)
        field = field_of(vectors if callable(vectors) else lambda _: np.array(vectors), target.grid)
        return Route(lambda: field, lambda p: field.map_points(p, inverse=True), described(source), described(target))

    return along
