import os
import sysconfig
import venv
from pathlib import Path

import pytest
from tests.workflows import python

from slipwarp.weights import ROOT


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release page")
    python(ROOT / "scripts/build_bundles.py", folder, check=True)
    return folder


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """An interpreter with slipwarp's requirements, but no way to import slipwarp."""
    folder = tmp_path_factory.mktemp("bare environment")
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "requirements.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


@pytest.fixture(scope="session")
def user_env():
    return {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


@pytest.fixture(scope="session")
def lend_kernels():
    """Shares the compiled kernels with another copy of the package, which would take a minute to compile its own."""
    cache = ROOT / "bundle/slipwarp/kernels/__pycache__"
    cache.mkdir(exist_ok=True)
    return lambda package: (package / "kernels/__pycache__").symlink_to(cache)


@pytest.fixture(scope="session")
def breath_results(breath_files):
    """What the installed package makes of the phantom with each model, at the fast preset."""
    import slipwarp

    return {model: slipwarp.register(*breath_files, model, "fast") for model in ("lung", "body")}
