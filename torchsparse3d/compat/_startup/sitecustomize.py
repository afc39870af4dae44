"""Adds the stand-ins' import hook to a process that `run` started, or to a child of one.

It imports neither torch nor the package, so a script's first lines can still set their variables.
"""

import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    if importlib.util.find_spec("torchsparse3d") is None:  # a source checkout
        sys.path.append(str(here.parents[2]))

    name = "torchsparse3d.compat._finder"
    spec = importlib.util.spec_from_file_location(name, here.parent / "_finder.py")
    assert spec is not None and spec.loader is not None
    finder = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(finder)
    finder.STAND_INS.serve(os.environ.get(finder.STARTUP_VARIABLE, "").split())

    # The environment may have a sitecustomize of its own, which this one hides.
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = ours
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _start()
