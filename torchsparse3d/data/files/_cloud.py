"""The record that `read_points` returns."""

import copy
import dataclasses
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from ..._stored import stored_in
from ._columns import XYZ, Columns, Header, xyz_of

Rows = Tensor | np.ndarray | slice | list[int] | list[bool]
_PARTS = ("xyz", "fields", "header")


@stored_in("torchsparse3d.data")
@dataclasses.dataclass(eq=False, repr=False)
class PointCloud:
    """Points and their fields. `cloud["name"]` and `cloud.name` are `cloud.fields["name"]`.

    `cloud[rows]`, with a mask, row numbers or a slice, is a cloud of those points.

    Attributes:
        xyz: `[P, 3]`; float32 where the file stores that in binary, else float64.
        fields: `[P]` or `[P, K]` tensors by lower-case name. A column of words is a NumPy array.
        header: what the file said of itself, as plain data, for `write_points` to say again.
    """

    xyz: Tensor
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    header: dict[str, Any] = dataclasses.field(default_factory=dict)

    def stack(self, *names: str) -> Tensor:
        """float32 `[P, C]`: these fields side by side, as features. "x", "y" and "z" count too."""
        return torch.column_stack([self[name].float() for name in names])

    def __len__(self) -> int:
        return self.xyz.shape[0]

    def __contains__(self, name: str) -> bool:
        name = self._own_name(name)
        return name in XYZ or name in self.fields

    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: Rows) -> "PointCloud": ...
    def __getitem__(self, key: str | Rows) -> Any:
        if not isinstance(key, str):
            return self._select(key)
        if key not in self:
            raise KeyError(f"no field {key!r}; this cloud has {', '.join([*XYZ, *self.fields])}")
        name = self._own_name(key)
        return self.xyz[:, XYZ.index(name)] if name in XYZ else self.fields[name]

    def __getattr__(self, name: str) -> Any:
        if name in _PARTS:  # not set yet, while unpickling
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        """A plain attribute would hide the field from its reader, but not from `write_points`."""
        if name in _PARTS or name not in self:
            super().__setattr__(name, value)
        elif (own := self._own_name(name)) in XYZ:
            self.xyz = self.xyz.clone()
            self.xyz[:, XYZ.index(own)] = torch.as_tensor(value, dtype=self.xyz.dtype)
        else:
            self.fields[own] = value

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "header" or value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"header": {}, **state})

    def __repr__(self) -> str:
        return f"PointCloud(points={len(self)}, dtype={self.xyz.dtype}, fields={list(self.fields)})"

    def _own_name(self, name: str) -> str:
        return name if name in self.fields else field_name(str(name), self.header)

    def _select(self, key: Rows) -> "PointCloud":
        index = key.cpu().numpy() if isinstance(key, Tensor) else key
        if getattr(index, "dtype", None) == np.uint8:
            raise TypeError("uint8 may be a mask or row numbers: convert it to bool or int64")
        rows = np.arange(len(self))[index].copy()
        if rows.ndim != 1:
            raise TypeError("a cloud takes a field's name, a [P] mask, [K] row numbers or a slice")
        fields = {
            name: (values if isinstance(values, Tensor) else np.asarray(values))[rows]
            for name, values in self.fields.items()
        }
        return PointCloud(self.xyz[rows], fields, copy.deepcopy(self.header))


def field_name(name: str, header: Header) -> str:
    """The lower-case name for one in any letter case, or spelled as in the file."""
    names = header.get("names", {})
    if name.lower() in names:
        return name.lower()
    spellings = {spelling.lower(): own for own, spelling in reversed(names.items())}
    if header.get("format") == "las":  # PDAL says GpsTime
        spellings = {own.replace("_", ""): own for own in names} | spellings
    return spellings.get(name.lower(), name.lower())


def cloud_of(columns: Columns, header: Header) -> PointCloud:
    fields = {name: _field(array) for name, array in columns.items() if name not in XYZ}
    return PointCloud(torch.from_numpy(xyz_of(columns)), fields, header)


def _field(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf":
        return array
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1 and int(array.max(initial=0)) < 2**63:
        dtype = np.dtype("i4" if dtype.itemsize == 2 else "i8")  # torch has few unsigned ops
    return torch.from_numpy(np.array(array, dtype, order="C"))
