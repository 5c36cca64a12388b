"""What MONAI's runner would take wrongly and in silence."""

import sys
from importlib.util import find_spec
from pathlib import Path

import fire
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from monai.bundle import create_workflow
from tests.workflows import bundle, configs

from slipwarp import InputError
from slipwarp.errors import root_cause

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture(autouse=True, scope="module")
def leave_the_process_as_it_was():
    from monai.utils import set_determinism

    hook = sys.excepthook
    yield
    sys.excepthook = hook
    set_determinism(None)


def initialized(files, **overrides):
    try:
        return create_workflow(config_file=files, logging_file=False, **overrides).parser
    except RuntimeError as error:
        raise root_cause(error) from None


def typed(name, *words):
    """As `python -m monai.bundle run` would pass these words on, without the cost of a process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "__spec__", find_spec("monai.bundle.__main__"), raising=False)
        patch.setattr(sys, "argv", ["", "run", *words])
        return initialized(configs("lung", name), **fire.Fire(lambda **options: options, list(words)))


@pytest.mark.parametrize(
    ("model", "names", "key", "message"),
    [
        ("lung", ["inference"], "outputdir", "no option 'outputdir'. Did you mean 'output_dir'"),
        ("lung", ["inference"], "epochs", "no option 'epochs'"),
        ("lung", ["inference"], "preset", "A preset is an overlay"),
        ("lung", ["inference"], "similarity#sigmaa", "'sigmaa' of similarity. Did you mean 'sigma'"),
        ("body", ["inference"], "regulariser::terms::folding::wieght", "Did you mean 'weight'"),
        ("lung", ["train"], "learningrate", "Did you mean 'learning_rate'"),
        ("body", ["train"], "train::trainer::blocks::epoch", "Did you mean 'epochs'"),
        ("lung", ["inference", "evaluate"], "dataset", "Did you mean 'dataset_dir'"),
        ("body", ["inference", "fast", "evaluate"], "output", "Did you mean 'output_dir'"),
    ],
)
def test_a_mistyped_override_is_named_before_any_work(model, names, key, message):
    with pytest.raises(InputError, match=message):
        initialized(configs(model, *names), **{key: "fast"})


def test_a_mistake_in_an_overlay_or_args_file_is_named_too(tmp_path):
    (tmp_path / "mine.yaml").write_text("levls: []\n")
    with pytest.raises(InputError, match=r"'levls' in .*mine.yaml"):
        initialized([*configs("lung", "inference"), str(tmp_path / "mine.yaml")])
    with pytest.raises(InputError, match="'levls'"):
        initialized(configs("lung", "inference"), args_file=str(tmp_path / "mine.yaml"))


def test_new_entries_that_something_uses_are_allowed(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "bending: {_target_: slipwarp.losses.BendingEnergyLoss}\n"
        "regulariser::terms::bending: {weight: '@strength', loss: '%bending'}\n"
    )
    parser = initialized([*configs("lung", "inference"), str(tmp_path / "mine.yaml")], strength=2, bundle_root=".")
    assert parser.get_parsed_content("regulariser").weights["bending"] == 2


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("lung", "inference paper voxelmorph evaluate dirlab"),
        ("lung", "inference classical evaluate popi"),
        ("lung", "train train_paper train_diffusion voxelmorph dirlab"),
        ("lung", "train train_paper train_total_variation"),
        ("body", "inference refine evaluate"),
        ("body", "train paper train_paper"),
        ("body", "train one_block voxelmorph summed finish_organs"),
    ],
)
def test_the_shipped_overlays_pass_the_check_and_touch_no_data(model, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert initialized(configs(model, *names.split())).get_parsed_content("network_def").state_dict()
    assert not list(tmp_path.iterdir())


@given(st.text("01e._,#x", min_size=1, max_size=5).filter(lambda text: text.strip(".")), st.booleans())
@example("1e3", False)
@example("000", True)
@example("run#2", False)
@example("a,b", False)
def test_a_typed_path_stays_as_typed(text, with_equals):
    parser = typed("inference", *([f"--output_dir={text}"] if with_equals else ["--output-dir", text]))
    assert str(parser.get_parsed_content("output_dir")) == text


def test_none_lists_quotes_and_the_constants_of_json_take_effect():
    options = {
        "train::dataset::patch": ("None", None),
        "weights": ("None", None),
        "amp": ("false", False),
        "held_out": ("null", None),
        "output_dir": ("'1e3'", "1e3"),
        "dataset_dir": ("['a', 'b#2']", ["a", Path("b#2")]),
    }
    parser = typed("train", *(f"--{key}={text}" for key, (text, _) in options.items()))
    assert [parser.get_parsed_content(key) for key in options] == [value for _, value in options.values()]


def test_a_path_that_an_overlay_gives_as_a_number_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("output_dir: 010\n")
    with pytest.raises(InputError, match=r"read as 8\. Put the path in quotes"):
        initialized([*configs("lung", "inference"), str(tmp_path / "mine.yaml")])


def test_the_real_runner_writes_where_it_was_told(breath_files, tmp_path):
    (tmp_path / "scan#2.nii.gz").symlink_to(breath_files[1])
    arguments = "--fixed", breath_files[0], "--moving", "scan#2.nii.gz", "--output_dir", "1e3"
    done = bundle("inference", configs("lung", "inference", "network"), *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "1e3/field.nii.gz").is_file()
