"""The networks are made of what any user has, so their speed and safety are the user's too."""

import ast
import importlib
from pathlib import Path

import pytest

import torchsparse3d as ts3

ROOT = Path(ts3.__file__).parents[1]
PUBLIC = [ts3, ts3.nn, ts3.nn.functional, ts3.data, ts3.metrics]
EXPORTS = [getattr(module, name) for module in PUBLIC for name in module.__all__]
ARGUMENT_CHECKS = ("torchsparse3d._checks", "torchsparse3d.nn.functional.points._clouds")
FILES = sorted(ROOT.glob("torchsparse3d/models/**/*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_imports_nothing_private(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    private = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.import_module("." * node.level + (node.module or ""), package)
            if not source.__name__.startswith(("torchsparse3d.models", *ARGUMENT_CHECKS)):
                names = [alias.name for alias in node.names]
                private += [name for name in names if getattr(source, name) not in EXPORTS]
    assert private == []
