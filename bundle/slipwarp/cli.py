"""The `slipwarp` command."""

import sys
from importlib import import_module
from pkgutil import iter_modules

import fire

import slipwarp
from slipwarp import commands
from slipwarp.errors import show_input_errors_in_one_line


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(slipwarp.__version__)
        return
    show_input_errors_in_one_line()
    names = [module.name for module in iter_modules(commands.__path__)]
    fire.Fire({name: getattr(import_module(f"slipwarp.commands.{name}"), name) for name in names}, name="slipwarp")
