"""setuptools' build backend, which also asks for nvcc from PyPI when the machine needs one."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from .toolkit import nvcc_requirements


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + nvcc_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + nvcc_requirements()
