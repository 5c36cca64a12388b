"""Writes docs/api.md from the signatures and docstrings of everything that the public packages export.

python scripts/write_api_reference.py
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

PACKAGES = (
    "geometry",
    "data",
    "radiotherapy",
    "transforms",
    "inferers",
    "networks",
    "losses",
    "metrics",
    "training",
    "synthesis",
)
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


def page() -> str:
    blocks = [INTRODUCTION.strip()]
    for package in map(import_module, ("slipwarp", *(f"slipwarp.{name}" for name in PACKAGES))):
        blocks += [f"## `{package.__name__}`", markdown(package.__doc__)]
        for name in sorted(package.__all__):
            part = getattr(package, name)
            if getattr(part, "__module__", "").startswith("slipwarp") and callable(part):
                call = textwrap.fill(signature(name, part), 120, subsequent_indent="    ")
                blocks += [f"### `{name}`", f"```text\n{call}\n```", markdown(part.__doc__)]
                blocks += members(part) if inspect.isclass(part) else []
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    (Path(__file__).resolve().parents[1] / "docs/api.md").write_text(page(), encoding="utf-8")
