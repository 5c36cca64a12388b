import pytest
import torch
from tests.workflows import parsed

from slipwarp.training.patients import write_phantoms


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("cohort"), count=3, spacing_mm=4.0)


@pytest.fixture
def trainer(cohort, tmp_path):
    def build(*overlays, folder="run", **overrides):
        torch.manual_seed(0)
        small = {"epochs": 2, "steps_per_epoch": 2, "train__dataset__patch": [32, 32, 32], "prediction__spacing_mm": 6}
        paths = {"dataset_dir": str(cohort), "output_dir": str(tmp_path / folder)}
        return parsed("lung", "train", *overlays, **small | paths | overrides).get_parsed_content("train::trainer")

    return build
