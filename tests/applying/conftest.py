import pytest
from tests.grids import OBLIQUE, SHIFT, WIDE, constant_field
from tests.results import stored_result


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The working folder holds `shift`, a result with one vector from OBLIQUE to WIDE."""
    monkeypatch.chdir(tmp_path)
    stored_result(tmp_path / "shift", constant_field(SHIFT, OBLIQUE), WIDE)
