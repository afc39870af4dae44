"""Which GPU architectures a build is for. One is a number, as 86 for sm_86."""

import os
import platform
import re
from dataclasses import dataclass

from .driver import Driver

OLDEST = 70
# Each one adds minutes to the build, and later cards run the PTX of the last.
DEFAULTS = (75, 80, 90)
JETSON_ORIN = 87  # which runs no other card's machine code
NAMED = {
    "kepler": "3.5",
    "maxwell": "5.0",
    "pascal": "6.0",
    "volta": "7.0",
    "volta+tegra": "7.2",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ampere+tegra": "8.7",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
    "blackwell+tegra": "11.0",
}


@dataclass(frozen=True)
class Targets:
    machine_code: tuple[int, ...]
    ptx: tuple[int, ...]  # which the driver compiles for any later card
    too_old: tuple[int, ...] = ()  # asked for, and left out

    def gencode_flags(self) -> list[str]:
        flags = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in self.machine_code]
        return flags + [f"-gencode=arch=compute_{a},code=compute_{a}" for a in self.ptx]

    def describe(self) -> str:
        names = [f"sm_{a}" for a in self.machine_code] + [f"compute_{a}" for a in self.ptx]
        left_out = f" (too old to build: {dotted(self.too_old)})" if self.too_old else ""
        return " ".join(names) + left_out


def dotted(architectures: tuple[int, ...]) -> str:
    return ", ".join(f"{a / 10:.1f}" for a in architectures)


def listed() -> Targets | None:
    """What TORCH_CUDA_ARCH_LIST asks for. PTX of the newest is always added."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    wanted, ptx = set(), set()
    for entry in re.findall(r"[^\s;,]+", text):
        name = entry.lower().removesuffix("+ptx")
        for word in NAMED.get(name, name).split():
            number = re.fullmatch(r"(\d+)\.(\d)[af]?", word)
            if number is None:
                raise SystemExit(
                    f"torchsparse3d: TORCH_CUDA_ARCH_LIST has {entry!r}, which is neither like "
                    f"8.6 or 9.0+PTX nor one of {', '.join(NAMED)}"
                )
            wanted.add(architecture := int(number[1] + number[2]))
            if name != entry.lower():
                ptx.add(architecture)
    if not wanted:
        return None
    # Container images set the variable for torch, with cards that are older than ours.
    built = sorted(a for a in wanted if a >= OLDEST)
    if not built:
        raise SystemExit(
            f"torchsparse3d: TORCH_CUDA_ARCH_LIST={text!r} names nothing from "
            f"{dotted((OLDEST,))} on, which the kernels need"
        )
    # The PTX of a card that is too old was meant to serve the later ones.
    ptx = {min(b for b in built if b >= a) for a in ptx} | {built[-1]}
    return Targets(tuple(built), tuple(sorted(ptx)), tuple(sorted(wanted - set(built))))


def cards_of(driver: Driver | None) -> tuple[int, ...]:
    """Those of the machine's GPUs that are new enough."""
    return tuple(sorted(a for a in driver.architectures if a >= OLDEST)) if driver else ()


def beyond(known: set[int], driver: Driver | None) -> tuple[int, ...]:
    """What the build needs and an nvcc that has the `known` architectures cannot give."""
    if targets := listed():
        return tuple(a for a in targets.machine_code if a not in known)
    return tuple(card for card in cards_of(driver) if card < min(known))


def choose(known: set[int], driver: Driver | None) -> Targets:
    """For an nvcc that nothing is `beyond`."""
    if targets := listed():
        return targets
    if driver:
        # A card that is newer than nvcc runs the PTX of the nearest older architecture.
        chosen = {max(a for a in known if a <= card) for card in cards_of(driver)}
        ptx = {max(a for a in known if a <= card) for card in cards_of(driver) if card not in known}
    else:
        jetson = [JETSON_ORIN] if platform.machine() == "aarch64" else []
        chosen, ptx = known & {*DEFAULTS, *jetson}, set()
    return Targets(tuple(sorted(chosen)), tuple(sorted(ptx | {max(chosen)})))
