"""A digest of the native sources, which tells a stale in-place build from a current one."""

import hashlib
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"


def source_fingerprint(module: str) -> str:
    """The digest of what goes into the "cpu" or the "cuda" module."""
    digest = hashlib.sha256()
    for folder in ("common", "portable", module):
        for path in sorted((SOURCES / folder).rglob("*")):
            if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
