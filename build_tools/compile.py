"""Writes a ninja file for one native module and runs it."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from .toolkit import Toolkit

ROOT = Path(__file__).resolve().parent.parent
BACKEND = ROOT / "torchsparse3d" / "backend"
SOURCES = BACKEND / "csrc"
# Run by its path, because importing the package needs torch and a finished build.
_SOURCE_RULES = runpy.run_path(str(BACKEND / "_fingerprint.py"))

COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCES}"]
# Without contraction a formula rounds the same way on every device; kernels call fma themselves.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
DEVICE_FLAGS = ["-x", "cu", "-fmad=false", "--extended-lambda", "--expt-relaxed-constexpr"]
GLIBC_WRAPPERS = Path(__file__).resolve().parent / "include"
LAUNCHERS = ("ccache", "sccache", "distcc")
HOPPER_GENCODE = ["-gencode=arch=compute_90a,code=sm_90a"]


def build_module(toolkit: Toolkit | None, outputs: list[Path]) -> None:
    """Builds `_cuda` with a toolkit, and `_cpu` without, and copies it to each output."""
    name = "cuda" if toolkit else "cpu"
    folder = Path(os.environ.get("TS3D_BUILD_DIR", ROOT / "build")).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which(compiler[0]) is None:
        raise SystemExit(f"torchsparse3d: the C++ compiler {compiler[0]!r} was not found; set CXX")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise SystemExit("torchsparse3d: Python.h was not found; on Debian, install python3-dev")
    host = [*compiler, *COMMON_FLAGS, *HOST_FLAGS, "-Wno-psabi", *_user_flags("CXXFLAGS")]

    commands = {}
    for source in _SOURCE_RULES["sources_of"](name):
        if source.suffix not in (".cpp", ".cu"):
            continue
        if source.stem.endswith("module"):  # these talk to CPython
            commands[source] = host + _module_flags(name, toolkit)
        elif toolkit:
            commands[source] = nvcc_command(toolkit, source)
        elif source.stem.endswith("_fma"):
            commands[source] = [*host, "-ffp-contract=fast"]
        else:
            commands[source] = host

    libraries = _user_flags("LDFLAGS")
    if toolkit:
        libraries += [f"-L{toolkit.library_dir}", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        libraries += ["-Wl,--exclude-libs,ALL"]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    (folder / "build.ninja").write_text(_ninja_file(commands, compiler, libraries))
    jobs = ["-j", os.environ.get("MAX_JOBS") or str(_usable_cores())]
    if subprocess.run([_ninja(), "-C", str(folder), *jobs], check=False).returncode:
        raise SystemExit(f"torchsparse3d: compiling the {name} module failed (see above)")
    for output in outputs:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / "module.so", output)


def _usable_cores() -> int:
    # A container or a cluster job may have far fewer than the machine.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _user_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _module_flags(name: str, toolkit: Toolkit | None) -> list[str]:
    fingerprint = _SOURCE_RULES["source_fingerprint"](name)
    architectures = toolkit.describe() if toolkit else ""
    return [
        f"-I{sysconfig.get_paths()['include']}",
        f"-DTS3D_MODULE=_{name}",
        f"-DTS3D_IS_CUDA={int(toolkit is not None)}",
        f'-DTS3D_FINGERPRINT="{fingerprint}"',
        f'-DTS3D_ARCHITECTURES="{architectures}"',
    ]


def nvcc_command(toolkit: Toolkit, source: Path) -> list[str]:
    gencode = HOPPER_GENCODE if source.stem.endswith("_wgmma") else toolkit.targets.gencode_flags()
    host = "-Xcompiler=" + ",".join(flag for flag in HOST_FLAGS if flag != "-Wall")
    flags = [*COMMON_FLAGS, *DEVICE_FLAGS, host, "-Xfatbin=-compress-all", *gencode]
    return [
        toolkit.nvcc,
        *_host_compiler(),
        f"-I{GLIBC_WRAPPERS}",
        *flags,
        *_user_flags("NVCCFLAGS"),
    ]


def _host_compiler() -> list[str]:
    """nvcc reads neither variable, and takes one program with no launcher before it."""
    words = _user_flags("CUDAHOSTCXX") or _user_flags("CXX")
    programs = [word for word in words if Path(word).name not in LAUNCHERS]
    return ["-ccbin", programs[0]] if programs else []


def _ninja() -> str:
    beside_python = str(Path(sys.executable).parent)
    found = shutil.which("ninja") or shutil.which("ninja", path=beside_python)
    if found is None:
        raise SystemExit("torchsparse3d: ninja was not found; run `pip install ninja`")
    return found


def _ninja_file(commands: dict[Path, list[str]], linker: list[str], libraries: list[str]) -> str:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    lines = [
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  description = compiling $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {command(linker)} -shared $in -o $out {command(libraries)}",
        "  description = linking",
    ]
    objects = []
    for source, words in commands.items():
        objects.append(f"{source.parent.name}_{source.stem}.o")
        escaped = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines += [f"build {objects[-1]}: compile {escaped}", f"  compiler = {command(words)}"]
    return "\n".join([*lines, f"build module.so: link {' '.join(objects)}", ""])
