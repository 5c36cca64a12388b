from pathlib import Path

import pytest
from hypothesis import settings

from slipwarp.data import write_image
from slipwarp.synthesis import Phantom

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def phantom():
    return Phantom()


@pytest.fixture(scope="session")
def breath(phantom):
    """Coarse, so that a registration takes a second."""
    return phantom.pair(4.0)


@pytest.fixture(scope="session")
def breath_files(breath, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("scans with spaces") / name for name in ("inhalé.nii.gz", "exhale.nii.gz")]
    for scan, path in zip((breath.fixed, breath.moving), paths, strict=True):
        write_image(scan, path)
    return paths


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("The real scans are not beside the checkout.")
    return folder
