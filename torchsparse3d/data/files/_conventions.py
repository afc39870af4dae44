"""What happens to columns between reading and writing: types go back, or conventions change."""

import re

import numpy as np

from ._columns import NORMALS, RGB, XYZ, Columns, Header, exactly_as, in_order, named

PCD_NORMALS = ("normal_x", "normal_y", "normal_z")

# Each entry is three columns, or one of three numbers a point.
_COLOUR_NAMES = [
    RGB,
    ("r", "g", "b"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
    *((name,) for name in ("rgb", "color", "colors", "colour", "colours")),
]
_NORMAL_NAMES = [NORMALS, PCD_NORMALS, ("normalx", "normaly", "normalz"), ("normal",), ("normals",)]
_WHITE = {"ply": 255, "pcd": 255, "pts": 255, "las": 65535, "xyzrgb": 1}
_NORMALS_IN = {"ply": NORMALS, "pcd": PCD_NORMALS, "las": NORMALS, "xyzn": NORMALS}
_BY_POSITION = {"xyzrgb": RGB, "xyzn": NORMALS}
_UNNAMED = ("column_3", "column_4", "column_5")


def described(columns: Columns) -> Header:
    """What a `PointCloud` cannot show: stored types, and the scale of the whole file's colours."""
    header: Header = {"types": {name: array.dtype.str[1:] for name, array in columns.items()}}
    columns = _renamed(columns, _COLOUR_NAMES, RGB)
    if _has_colours(columns):
        header["white"] = _white([columns[channel] for channel in RGB], 1)
    return header


def as_stored(columns: Columns, header: Header) -> Columns:
    """For the format that they came from: in the file's order, and in its types if they fit."""
    if header["format"] == "las" and header.get("white") != 255:
        fresh = [name for name in RGB if name in columns and columns[name].dtype == np.uint8]
        columns = columns | {name: _rescaled(columns[name], 255, 65535) for name in fresh}
    if header["format"] == "pcd" and "red" not in header.get("names", {}):
        columns = _with_white(columns, header, 255)  # to be packed
    types = header.get("types", {})
    numbers = [
        n for n, a in columns.items() if a.dtype.kind not in "OU" and types.get(n, "U")[0] in "biuf"
    ]
    cast = {name: exactly_as(columns[name], types[name]) for name in numbers}
    if "delimiter" not in header and any(
        cast.get(axis) is None for axis in XYZ
    ):  # one type for all
        cast = {name: array for name, array in cast.items() if name not in XYZ}
    columns = columns | {name: array for name, array in cast.items() if array is not None}
    return in_order(columns, header.get("names", {}))


def translated(columns: Columns, source: Header, target: str) -> Columns:
    """For another format. Fields that came from no file stay as given, but for LAS's colours."""
    if not source:
        if target in _BY_POSITION and {*_BY_POSITION[target]} <= {*columns}:
            return in_order(columns, (*XYZ, *_BY_POSITION[target]))
        is_16_bit = "red" in columns and columns["red"].dtype in (np.uint16, np.int32)
        return _with_white(columns, {}, 65535) if target == "las" and not is_16_bit else columns
    if target not in ("npz", "las"):
        columns = named((re.sub(r'[\s,;|"#]+', "_", name) for name in columns), columns.values())
    if source.get("format") in _BY_POSITION:
        columns = _renamed(columns, [_UNNAMED], _BY_POSITION[source["format"]])
    if target in _WHITE:
        columns = _with_white(_renamed(columns, _COLOUR_NAMES, RGB), source, _WHITE[target])
    if target in _NORMALS_IN:
        columns = _renamed(columns, _NORMAL_NAMES, _NORMALS_IN[target])
    if target in _BY_POSITION and len(columns) > 3:
        wanted = _BY_POSITION[target]
        if not {*wanted} <= {*columns} and not {*_UNNAMED} <= {*columns}:
            raise ValueError(
                f"other programs would take its fields for {', '.join(wanted)}: use .xyz"
            )
        columns = in_order(columns, (*XYZ, *wanted))
    return columns


def _renamed(columns: Columns, spellings: list[tuple[str, ...]], names: tuple[str, ...]) -> Columns:
    """With the first of `spellings` that is there called `names`, unless those are taken."""
    for old in spellings if not {*names} & {*columns} else ():
        shape = (3,) if len(old) == 1 else ()
        if all(name in columns and columns[name].shape[1:] == shape for name in old):
            arrays = columns[old[0]].T if shape else [columns[name] for name in old]
            before = list(columns)[: list(columns).index(old[0])]
            others = {name: array for name, array in columns.items() if name not in old}
            return in_order(others | dict(zip(names, arrays)), (*before, *names))
    return columns


def _has_colours(columns: Columns) -> bool:
    return all(
        c in columns and columns[c].ndim == 1 and columns[c].dtype.kind in "iuf" for c in RGB
    )


def _white(channels: list[np.ndarray], at_least: int) -> int:
    """Files rarely say it, and LAS files often hold 8-bit colours, so the values tell."""
    highest = max(np.fmax.reduce(channel, initial=0) for channel in channels)
    if all(channel.dtype == np.uint8 for channel in channels):
        return 255
    if highest <= 1 and channels[0].dtype.kind == "f":
        return 1 if any((channel % 1 > 0).any() for channel in channels) else at_least
    return max(at_least, 255 if highest <= 255 else 65535)


def _with_white(columns: Columns, source: Header, white: int) -> Columns:
    if not _has_colours(columns):
        return columns
    old = _white([columns[channel] for channel in RGB], source.get("white", 1))
    names = list(RGB)
    if white == 255 and "alpha" in columns and _is_within(columns["alpha"], old):
        names.append("alpha")
    for name in names:
        if not _is_within(columns[name], old):
            raise ValueError(
                f"{name} is not a colour from 0 to {old}, as it has gaps or other values: "
                "fill or clip it, or give it another name"
            )
    own = {name: 255 if columns[name].dtype == np.uint8 else old for name in names}
    return columns | {name: _rescaled(columns[name], own[name], white) for name in names}


def _is_within(values: np.ndarray, white: int) -> bool:
    return values.dtype.kind in "iuf" and bool(((values >= 0) & (values <= white)).all())


def _rescaled(values: np.ndarray, old: int, new: int) -> np.ndarray:
    """Between 8 and 16 bits the factor is 256, as the LAS specification has it."""
    values = values.astype(np.float64)
    if new == 1:
        return values / old
    if {old, new} == {255, 65535}:
        values = values * 256 if new > old else values // 256
    else:
        values = values * (new / old)
    return values.round().astype("u1" if new == 255 else "u2")
