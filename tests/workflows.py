"""Runs the shipped configs as users do."""

import subprocess
import sys

from monai.bundle import ConfigParser

from slipwarp.weights import ROOT


def configs(model, *names):
    return [str(ROOT / "configs" / model / f"{name}.json") for name in names]


def parsed(model, *names, **overrides):
    """Double underscores in an override stand for MONAI's `::`."""
    parser = ConfigParser(ConfigParser.load_config_files(configs(model, *names)))
    parser.update({key.replace("__", "::"): value for key, value in overrides.items()})
    return parser


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)


def bundle(run_id, files, *arguments, **options):
    return python("-m", "monai.bundle", "run", run_id, "--config_file", str(files), *arguments, **options)
