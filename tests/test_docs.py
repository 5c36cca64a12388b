"""Runs the `sh` and `python` blocks of the README and the docs, on the phantom, and follows their links."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import slipwarp
from slipwarp import cli
from slipwarp.data import write_image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("models/*/README.md")]


def blocks(page):
    found = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if not text.startswith("make ")]  # That runs these tests.


@pytest.fixture(scope="module")
def files(phantom, breath, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    sides = ("inhale", "exhale"), (breath.fixed, breath.moving), (breath.truth, None), breath.landmarks()
    for name, scan, field, points in zip(*sides, strict=True):
        write_image(scan, folder / f"{name}.nii.gz")
        write_image(phantom.labels(scan.grid, field), folder / f"{name}_labels.nii.gz")
        np.savetxt(folder / f"{name}.csv", points, "%.3f", ",", header="x,y,z", comments="")
    return folder


def run_command(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "slipwarp":  # In this process, which spares importing MONAI again.
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        cli.main()
    else:
        subprocess.run(re.sub("^python", shlex.quote(sys.executable), line), shell=True, check=True)


# test_components.py checks what the examples of components.md compute.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p.stem != "components"], ids=lambda page: page.stem)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    if page.stem != "README" and any(re.search(r"\bout\b", text) for _, text in blocks(page)):
        slipwarp.register("inhale.nii.gz", "exhale.nii.gz", preset="network").save("out")
    variables = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, variables)
        else:
            for line in text.replace("\\\n", " ").splitlines():
                run_command(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
