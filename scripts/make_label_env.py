"""Makes a MONAI Label server with both bundles, in its own environment: python3.11 scripts/make_label_env.py DIR"""

import argparse
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from build_bundles import ROOT, bundle_files, requirements

# Their own requirements conflict with a current PyTorch, or pull in gigabytes that the bundle app never imports.
_WITHOUT_REQUIREMENTS = ["monailabel==0.8.5", "pydicom-seg==0.4.1", "torchvision==0.15.2"]
_SERVER = """
    pydicom==2.4.4 pynetdicom<3 dicomweb-client[gcp]<0.60 SimpleITK pynrrd scikit-image shapely jsonschema
    fastapi uvicorn pydantic-settings python-multipart httpx requests-toolbelt passlib bcrypt pyjwt google-auth
    cachetools expiring-dict girder-client psutil schedule timeloop watchdog setuptools
""".split()  # noqa: SIM905

_START = """#!/bin/sh
# Usage: start STUDIES [options of monailabel start_server]
# MONAI Label's own defaults listen on every interface and call outside hosts.
here=$(cd "$(dirname "$0")" && pwd)
studies=${{1:?Give the folder of scans}}
shift
PATH="$here/venv/bin:$PATH" exec python -m monailabel.main start_server --app "$here/app" --studies "$studies" \\
    --host 127.0.0.1 --conf zoo_source ngc --conf sam2 false --conf models {names} "$@"
"""


def make_environment(folder: Path, torch_version: str, share: bool) -> None:
    venv.create(folder, with_pip=not share)
    if share:
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n", encoding="utf-8")
    install = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*install, *([] if share else [f"torch=={torch_version}"]), *requirements(), *_SERVER], check=True)
    subprocess.run([*install, "--no-deps", *_WITHOUT_REQUIREMENTS], check=True)


def make_app(folder: Path, environment: Path, names: dict[str, str]) -> None:
    """The stock app, with each model's bundle. Fine-tuned weights and runs that are already there stay."""
    shutil.copytree(environment / "monailabel/sample-apps/monaibundle", folder, dirs_exist_ok=True)
    for model, name in names.items():
        for file, content in bundle_files(model).items():
            path = folder / "model" / name / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", action="store_true", help="use the packages that this Python has, such as PyTorch")
    arguments = parser.parse_args()
    if sys.version_info[:2] != (3, 11):
        parser.error("MONAI Label 0.8.5 and the torchvision that it is given here need Python 3.11.")
    folder = arguments.folder.resolve()
    bundles = [json.loads(path.read_bytes()) for path in sorted(ROOT.glob("configs/*/metadata.json"))]
    names = {bundle["model"]: bundle["name"] for bundle in bundles}
    make_environment(folder / "venv", bundles[0]["pytorch_version"], arguments.share)
    make_app(folder / "app", folder / "venv", names)
    (folder / "start").write_text(_START.format(names=",".join(names.values())), encoding="utf-8")
    (folder / "start").chmod(0o755)
    print(f"Start the server with: {folder / 'start'} STUDIES")


if __name__ == "__main__":
    main()
