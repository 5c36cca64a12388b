import pytest

from slipwarp.training.patients import write_phantoms


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("cohort"), count=3, spacing_mm=4.0)
