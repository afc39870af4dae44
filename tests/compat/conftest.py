import sys

import pytest

from torchsparse3d.compat import _finder, _install, _rows

NAMES = {name.split(".")[0] for i in _finder.INTERFACES for name in _finder.import_names(i)}


NAMES.add("cumm")


def peer_modules():
    return [
        name for name in sys.modules if name.split(".")[0] in NAMES or name.startswith("Minkowski")
    ]


@pytest.fixture
def no_stand_ins(monkeypatch):
    """As a new process, in which nothing is installed and no peer is imported."""
    monkeypatch.setattr(_rows.Duplicates, "strict", False)
    monkeypatch.setattr(_install, "_installed", {})
    monkeypatch.setattr(_finder.STAND_INS, "interface_of", {})
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    hidden = {name: sys.modules.pop(name) for name in peer_modules()}
    yield
    for name in peer_modules():
        del sys.modules[name]
    sys.modules.update(hidden)
