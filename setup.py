"""Builds the two native modules. Neither links against torch, so torch is not needed here."""

import os
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from build_tools.compile import BACKEND, build_module
from build_tools.toolkit import find_toolkit


class BuildWithNinja(build_ext):
    def run(self) -> None:
        # The Makefile installs first and compiles afterwards, where progress can be seen.
        if self.editable_mode and os.environ.get("TS3D_COMPILE") == "0":
            self.extensions = []
            return
        self.toolkit = find_toolkit()
        if self.toolkit is None:
            # One left by an earlier build would otherwise go into the wheel.
            for left_over in Path(self.build_lib).glob("torchsparse3d/backend/_cuda.*"):
                left_over.unlink()
            self.extensions = [e for e in self.extensions if not e.name.endswith("_cuda")]
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        # Python 3.15 would add the platform to the name, where older ones do not look.
        return os.path.join(*fullname.split(".")) + ".abi3.so"

    def build_extension(self, ext: Extension) -> None:
        toolkit = self.toolkit if ext.name.endswith("_cuda") else None
        output = Path(self.get_ext_fullpath(ext.name))
        # Python that is started in the clone imports the clone, so `pip install .` serves it too.
        build_module(toolkit, [output, BACKEND / output.name])


if sys.platform == "win32":
    raise SystemExit("torchsparse3d does not build on Windows itself; use WSL")

setup(
    packages=[*find_packages(include=["torchsparse3d*"]), "torchsparse3d._examples"],
    package_dir={"torchsparse3d._examples": "examples"},
    ext_modules=[
        Extension(f"torchsparse3d.backend.{name}", sources=[], py_limited_api=True)
        for name in ("_cpu", "_cuda")
    ],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
