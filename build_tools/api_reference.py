"""Writes docs/api.md from the package's `__all__` lists, signatures and docstrings."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torchsparse3d as ts3
from torchsparse3d._stored import SOURCE_MODULES

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
<!-- Written by `make docs` from the source. -->

# API reference

These names, as they are spelled here, are the [public interface](stability.md). Each links to its
source, and `help()` shows the same text. [Conventions](tensors.md#conventions) hold for all of
them. The examples take these imports:

```python
import torch
import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
```
"""
SECTIONS = (
    ("Tensors", "ts3", ts3),
    ("Functions", "F", ts3.nn.functional),
    ("Layers", "spnn", ts3.nn),
    ("Networks", "ts3.models", ts3.models),
    ("Tasks", "ts3.tasks", ts3.tasks),
    ("Data", "ts3.data", ts3.data),
    ("Metrics", "ts3.metrics", ts3.metrics),
    ("Pictures", "ts3.pictures", ts3.pictures),
    ("Compatibility", "ts3.compat", ts3.compat),
)


def render() -> str:
    contents = " · ".join(f"[{title}](#{title.lower()})" for title, _, _ in SECTIONS)
    parts = [INTRODUCTION, f"{contents}\n"]
    for title, prefix, namespace in SECTIONS:
        parts += [f"## {title}\n", *_entries(prefix, namespace)]
    parts.append(
        "For the modules that stand in for other packages, see [Migration](migration.md).\n"
    )
    return "\n".join(parts)


def _entries(prefix: str, namespace: ModuleType) -> list[str]:
    public = {name: getattr(namespace, name) for name in namespace.__all__}
    names = [name for name, value in public.items() if callable(value)]
    entries: list[str] = []
    described: set[object] = set()  # a method that classes share is described once
    for name in sorted(names, key=str.lower):
        value = public[name]
        source = f"../{SOURCE_MODULES.get(value, value.__module__).replace('.', '/')}.py"
        lines = [f"**[{prefix}.{name}]({source})**{_call(value)}<br>", _summary(value)]
        lines += _details(value)
        members = _members(value, described) if inspect.isclass(value) else []
        entries.append(
            "\n".join([*lines, *(["", "*Members:*", ""] if members else []), *members, ""])
        )
    return entries


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torchsparse3d")


def _torch_namesake(value: Any) -> str | None:
    """The torch layer whose constructor a class inherits; its signature varies by version."""
    # By the class that holds it, because torch.compile replaces Module.__init__ itself.
    holders = [base for base in getattr(value, "__mro__", ()) if "__init__" in vars(base)]
    if not holders or not holders[0].__module__.startswith("torch.nn"):
        return None
    return next(base for base in value.__mro__ if not _is_ours(base)).__name__


def _call(value: Any) -> str:
    if hasattr(value, "_fields"):
        return f"`({', '.join(value._fields)})`"
    match _torch_namesake(value):
        case None:
            return f"`{_signature(value)}`"
        case "Module":
            return "`()`"
    return "`(...)`"


def _signature(function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p for p in bare if p.name != "self"]))
    fields = getattr(signature.return_annotation, "_fields", None)
    return f"{text} -> ({', '.join(fields)})" if fields else text


def _summary(value: Any) -> str:
    text = value.__doc__ or ""
    if hasattr(value, "_fields") and text.startswith(f"{value.__name__}("):
        text = "A named tuple."
    text = " ".join(text.strip().split("\n\n")[0].split())
    if (namesake := _torch_namesake(value)) not in (None, "Module"):
        text += f" The arguments are those of `torch.nn.{namesake}`."
    return text.replace("`functional.", "`F.").strip()


def _details(value: Any) -> list[str]:
    """The lines of Markdown for all that follows the summary."""
    lines = []
    for part in (
        inspect.cleandoc(value.__doc__ or "").replace("`functional.", "`F.").split("\n\n")[1:]
    ):
        title, _, body = part.partition("\n")
        body = textwrap.dedent(body)
        lines.append("")
        if title in ("Args:", "Attributes:"):
            for entry in re.split(r"\n(?=\S)", body):
                names, _, text = " ".join(entry.split()).partition(": ")
                lines.append(f"- *{names}*: {text}")
        elif title == "Returns:":
            lines.append(f"*Returns:* {' '.join(body.split())}")
        elif title == "Example:":
            lines += ["```pycon", *body.splitlines(), "```"]
        else:
            lines += part.splitlines()
    return lines


def _members(cls: type, described: set[object]) -> list[str]:
    members: dict[str, Any] = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members |= vars(base)
    lines, plain = [], []
    for name, member in members.items():
        is_property = isinstance(member, property | functools.cached_property)
        function: Any = member if is_property else getattr(cls, name, None)
        if name.startswith("_") or not (is_property or inspect.isroutine(function)):
            continue
        call = "" if is_property else _signature(function)
        summary = _summary(function)
        if summary:
            lines.append(f"- `{name}{call}`: {summary}")
            if member not in described:
                lines += [line and f"  {line}" for line in _details(function)]
            described.add(member)
        elif name not in ("extra_repr", "reset_parameters") and name + call != "forward(x)":
            plain.append(f"`{name}{call}`")
    return lines + [f"- {', '.join(plain)}"] * bool(plain)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
