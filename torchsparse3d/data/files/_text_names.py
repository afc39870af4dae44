"""A header line's names, and which of them are x, y and z."""

import re

from ._cells import cells_of, count_numbers, delimiter_of
from ._columns import RGB, XYZ

ADVICE = 'name the columns in a header, or pass them, as in columns=["id", "x", "y", "z"]'

_LABEL = re.compile(r"^[#/% ]*(?:[A-Za-z ]+:\s)?")  # as in "# Columns: x y z"
_REMARK = re.compile(r"(?<![,;|]) #(?![\d,;|\t]|$).*")  # but not "Tree #" or "Pole #2"
_UNIT = re.compile(r"\s*(?:\([^)]*\)|\[[^]]*\])")
_AXIS = r"(?:(?:p|pos|position|point|coord)[_.]?)?{}(?:_m|_?coord(?:inate)?|_?pos)?"
_IN_METRES = "(?:{})(?:_m)?"
_SPELLINGS = {  # the first pattern to match decides: beside an altitude, a height is an object's
    "x": ("x", _AXIS.format("x"), _IN_METRES.format("easting|east|points:0")),
    "y": ("y", _AXIS.format("y"), _IN_METRES.format("northing|north|points:1")),
    "z": (
        "z",
        _AXIS.format("z"),
        _IN_METRES.format("elevation|elev|altitude|alt|points:2"),
        _IN_METRES.format("height"),
    ),
}
_LIKE_Z = re.compile(r"^z_|(^|_)(elev(ation)?|alt(itude)?)(_|$)|^(rl|(ground_|reduced_)?level)$")


def spellings_in(line: str) -> list[str]:
    """The names as the file has them."""
    text = _LABEL.sub("", line)
    if (before := _REMARK.sub("", text)) != text and is_header(before):
        text = before
    # A unit may hold separators, so a stand-in takes its place while the line is split.
    units, text = iter(_UNIT.findall(text)), _UNIT.sub("\a", text)
    return [re.sub("\a", lambda _: next(units), c) for c in cells_of(text, delimiter_of(text))]


def names_in(line: str) -> list[str]:
    """Lower-case names without units, with the usual spellings of xyz and colours unified."""
    names = _plain_names(line)
    for axis in XYZ:
        for name in _candidates(names, axis)[:1]:
            names[names.index(name)] = axis
    is_colour = {*"rgb"} <= {*names} and not {*RGB} & {*names}
    return [dict(zip("rgb", RGB)).get(name, name) for name in names] if is_colour else names


def is_header(line: str) -> bool:
    """A name may be a number, such as a year, but "x 1 y 2 z 3" states values."""
    names = names_in(line)
    if not {*XYZ} <= {*names}:
        return False
    places = sorted(map(names.index, XYZ))
    return not count_numbers(names[places[0] : places[2]])


def check_axes_are_clear(line: str) -> None:
    names = _plain_names(line)
    found = {axis: _candidates(names, axis) for axis in XYZ}
    if found["z"][0].startswith("height"):  # of the ground, or of an object on it?
        found["z"] += filter(_LIKE_Z.search, names)
    for axis, rivals in found.items():
        if len(rivals) > 1:
            raise ValueError(f"{rivals[0]!r} and {rivals[1]!r} could both be {axis}; {ADVICE}")
    pair = {"easting", "northing"}
    if pair <= {*names} and len(pair & {*found["x"], *found["y"]}) == 1:
        raise ValueError(f"it has easting and northing, but also x or y; {ADVICE}")


def _plain_names(line: str) -> list[str]:
    return ["_".join(_UNIT.sub("", c).lower().strip("'").split()) for c in spellings_in(line)]


def _candidates(names: list[str], axis: str) -> list[str]:
    matches = ([name for name in names if re.fullmatch(p, name)] for p in _SPELLINGS[axis])
    return next(filter(None, matches), [])
