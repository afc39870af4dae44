"""Which native sources go into each module, and a digest that tells a stale build."""

import hashlib
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"


def sources_of(module: str) -> list[Path]:
    """The files, headers included, of the "cpu" or the "cuda" module. Their names decide."""
    files = sorted(SOURCES.glob("*/*"))
    if module == "cpu":
        return [path for path in files if path.suffix in (".h", ".cpp")]
    suffixes = (".h", ".cpp", ".cuh", ".cu")
    return [path for path in files if path.suffix in suffixes and "_cpu" not in path.stem]


def source_fingerprint(module: str) -> str:
    digest = hashlib.sha256()
    for path in sources_of(module):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
