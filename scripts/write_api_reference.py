"""Writes docs/api.md from the signatures and docstrings of everything that the public packages export.

python scripts/write_api_reference.py
"""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import slipwarp

INTERNAL = "anatomy", "bundles", "commands", "kernels", "label"
INTRODUCTION = """# API reference

Any class here can be a `_target_` in a config. [components.md](components.md) has the conventions and examples.
`python scripts/write_api_reference.py` writes this page from the docstrings.
"""
_CALLS = "__call__", "forward"


def signature(name: str, callee: Any) -> str:
    """Without types: the text gives shapes and units, which say more."""
    try:
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(callee).parameters.values()]
    except ValueError:  # An exception class has none.
        return name
    text = str(inspect.Signature([parameter for parameter in parameters if parameter.name != "self"]))
    return name + re.sub(r"<(?:class|function) '?([\w.]+).*?>", r"\1", text)


def markdown(docstring: str | None) -> str:
    """The entries of sections such as "Args:" become a list."""
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    text = re.sub(r"^(Raises|Returns):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    text = re.sub(
        r"^    (\w[\w, ]*): ", lambda found: f"- `{found[1].replace(', ', '`, `')}`: ", text, flags=re.MULTILINE
    )
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def members(kind: type) -> Iterator[str]:
    """The calls, methods and properties that have a docstring, and are ours."""
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        member = vars(owner).get(name)
        if not owner.__module__.startswith("slipwarp") or (name.startswith("_") and name not in _CALLS):
            continue
        is_property = isinstance(member, property | cached_property)
        if (is_property or inspect.isroutine(member)) and member.__doc__:
            head = (
                f".{name}" if is_property else signature("call" if name in _CALLS else f".{name}", getattr(kind, name))
            )
            yield f"`{head}`: {markdown(member.__doc__)}"


def entry(name: str, part: Any) -> list[str]:
    call = textwrap.fill(signature(name, part), 120, subsequent_indent="    ")
    methods = members(part) if inspect.isclass(part) else ()
    return [f"### `{name}`", f"```text\n{call}\n```", markdown(part.__doc__), *methods]


def page() -> str:
    """What `slipwarp` itself exports is listed only there."""
    found = [module.name for module in pkgutil.iter_modules(slipwarp.__path__) if module.ispkg]
    blocks = [INTRODUCTION.strip()]
    for package in (slipwarp, *(import_module(f"slipwarp.{name}") for name in found if name not in INTERNAL)):
        names = set(getattr(package, "__all__", ())) - set(() if package is slipwarp else slipwarp.__all__)
        if parts := {name: part for name in sorted(names) if callable(part := getattr(package, name))}:
            blocks += [f"## `{package.__name__}`", markdown(package.__doc__)]
            blocks += [block for item in parts.items() if item[1] is not Any for block in entry(*item)]
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    (Path(__file__).resolve().parents[1] / "docs/api.md").write_text(page(), encoding="utf-8")
