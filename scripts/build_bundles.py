"""Builds each model's bundle as a zip in the model zoo's layout: python scripts/build_bundles.py OUT_DIR"""

import argparse
import hashlib
import json
import re
import tomllib
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "bundle" / "slipwarp"
CHECKSUMS = "SHA256SUMS"

# MONAI runs `initialize` before the bundle's folder is on the path, and tells a config nothing of where it lies.
_FIND_ITSELF = {
    "bundle_root": ".",
    "bundle_imports": ["$import inspect", "$import runpy"],
    "workflow": "$next(call.frame.f_locals['self'] for call in inspect.stack(0) if call.function == 'initialize')",
}
_ACTIVATE = (
    "$runpy.run_path(str(@workflow.config_root_path / '../slipwarp/bundles/activation.py'))['activate'](@workflow)"
)


def requirements() -> list[str]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]


def all_metadata() -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(ROOT.glob("configs/*/metadata.json"))]


def build(out_dir: Path) -> list[Path]:
    """The same sources give the same bytes."""
    out_dir.mkdir(parents=True, exist_ok=True)
    archives = []
    for metadata in all_metadata():
        archives.append(out_dir / f"{metadata['name']}_v{metadata['version']}.zip")
        _write_zip(archives[-1], metadata["name"], bundle_files(metadata["model"]))
    (out_dir / CHECKSUMS).write_bytes(_checksums({path.name: path.read_bytes() for path in archives}))
    return archives


def bundle_files(model: str) -> dict[str, bytes]:
    configs, models = ROOT / "configs" / model, ROOT / "models" / model
    files = {f"slipwarp/{path.relative_to(PACKAGE).as_posix()}": path.read_bytes() for path in _files(PACKAGE, "**/*")}
    files |= {f"configs/{path.name}": _relocated(path) for path in _files(configs, "*")}
    files |= {f"models/{name}": (models / name).read_bytes() for name in ("model.pt", "paper.pt")}
    files |= _docs(models)
    files["LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files["requirements.txt"] = "".join(f"{line}\n" for line in requirements()).encode()
    return files | {CHECKSUMS: _checksums(files)}


def _files(folder: Path, pattern: str) -> list[Path]:
    paths = (path for path in folder.glob(pattern) if path.is_file() and not path.name.startswith("."))
    return [path for path in paths if path.parent.name != "__pycache__"]


def _relocated(path: Path) -> bytes:
    """A config that takes its weights and code from its bundle, not from an installed slipwarp."""
    if path.suffix != ".json":
        return path.read_bytes()
    text = re.sub(r"shipped\('\w+/([\w.]+)'\)", r"str(@bundle_root) + '/models/\1'", path.read_text(encoding="utf-8"))
    if "initialize" in (config := json.loads(text)):
        text = json.dumps(_FIND_ITSELF | config | {"initialize": [_ACTIVATE, *config["initialize"]]}, indent=2) + "\n"
    return text.encode()


def _docs(models: Path) -> dict[str, bytes]:
    """The model card, its data credits on their own as the zoo expects, and the manual that the card links to."""
    files = {
        f"docs/{path.relative_to(ROOT / 'docs').as_posix()}": path.read_bytes()
        for path in _files(ROOT / "docs", "**/*")
    }
    card = (models / "README.md").read_text(encoding="utf-8").replace("](../../docs/", "](")
    credits = card.split("\n## Data\n")[1].split("\n## ")[0]
    usage = "\n## Use\n\nSee [running the bundle](bundles.md) and [serving it in MONAI Label](monai_label.md).\n"
    notice = "The bundle holds no scans. Its weights were trained on the data below, which keep their own terms.\n"
    return files | {"docs/README.md": (card + usage).encode(), "docs/data_license.txt": (notice + credits).encode()}


def _checksums(files: dict[str, bytes]) -> bytes:
    """As `sha256sum --check` reads them."""
    return "".join(f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files)).encode()


def _write_zip(path: Path, folder: str, files: dict[str, bytes]) -> None:
    unfinished = path.with_suffix(".unfinished")
    with zipfile.ZipFile(unfinished, "w") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(f"{folder}/{name}")  # Dated 1980, whenever it is built.
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    unfinished.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    print(*build(parser.parse_args().out_dir), sep="\n")
