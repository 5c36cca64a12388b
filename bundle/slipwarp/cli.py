"""The `slipwarp` command."""

import atexit
import gc
import sys
from collections import Counter
from importlib import import_module
from pkgutil import iter_modules

import fire

import slipwarp
from slipwarp import commands
from slipwarp.errors import InputError, show_input_errors_in_one_line


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(slipwarp.__version__)
        return
    show_input_errors_in_one_line()
    # Importing PyTorch and MONAI makes a million objects, which the collector would search again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _refuse_repeated_options(sys.argv[1:])
    names = [module.name for module in iter_modules(commands.__path__)]
    fire.Fire({name: getattr(import_module(f"slipwarp.commands.{name}"), name) for name in names}, name="slipwarp")


def _refuse_repeated_options(words: list[str]) -> None:
    """fire would keep the last, and so drop the first dose of `--add a --add b`."""
    options = Counter(word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    for name, count in options.items():
        if name and count > 1:
            raise InputError(f"--{name} is given {count} times. Give it once.")
