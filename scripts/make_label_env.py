"""Makes a MONAI Label server with both bundles, in its own environment: python3.11 scripts/make_label_env.py DIR"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from build_bundles import ROOT, all_metadata, bundle_files, requirements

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
export PATH="$here/venv/bin:$PATH" PYTHONPATH="$here"
exec python -m monailabel.main start_server --app "$here/app" --studies "$studies" --uvicorn_app label_server:app \\
    --host 127.0.0.1 --conf zoo_source ngc --conf sam2 false --conf models {names} "$@"
"""


def make_environment(folder: Path, share: bool) -> None:
    venv.create(folder, with_pip=not share)
    if share:
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n", encoding="utf-8")
    install = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    torch = [] if share else [f"torch=={all_metadata()[0]['pytorch_version']}"]
    subprocess.run([*install, *torch, *requirements(), *_SERVER], check=True)
    subprocess.run([*install, "--no-deps", *_WITHOUT_REQUIREMENTS], check=True)


def make_server(folder: Path) -> None:
    """The stock app with each model's bundle, and the start script. Fine-tuned weights that are there stay."""
    shutil.copytree(folder / "venv/monailabel/sample-apps/monaibundle", folder / "app", dirs_exist_ok=True)
    for bundle in all_metadata():
        for file, content in bundle_files(bundle["model"]).items():
            path = folder / "app/model" / bundle["name"] / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    shutil.copy(ROOT / "scripts/label_server.py", folder)
    names = ",".join(bundle["name"] for bundle in all_metadata())
    (folder / "start").write_text(_START.format(names=names), encoding="utf-8")
    (folder / "start").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", action="store_true", help="use the packages that this Python has, such as PyTorch")
    arguments = parser.parse_args()
    if sys.version_info[:2] != (3, 11):
        parser.error("MONAI Label 0.8.5 and the torchvision that it is given here need Python 3.11.")
    folder = arguments.folder.resolve()
    make_environment(folder / "venv", arguments.share)
    make_server(folder)
    print(f"Start the server with: {folder / 'start'} STUDIES")


if __name__ == "__main__":
    main()
