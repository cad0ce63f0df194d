"""A tensor map of a NumPy array, as an argument of a PTX launch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tilesim._arguments import whole_number
from tilesim._call import Param, tensor_map

_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
"""As `CUtensorMapDataType` numbers them."""
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
"""Any other type goes as the unsigned one of so many bytes."""
_BITS = 8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6
"""Of each `CUtensorMapDataType`, in global memory."""
_UNPACKED = "float4", "float6", "int4", "uint4"
"""NumPy gives each of their elements a byte."""


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A `CUtensorMap` of an array, which may be a strided view. It is passed by value.

    Lists are in the order of the array's axes. Along the last, the map counts in its own unit:
    elements of `element_type`, or the slices of an interleaved tensor.
    """

    array: np.ndarray
    """Its last axis must be contiguous, and no stride negative. Stores change it in place."""
    box: Sequence[int]
    """What one copy moves along each axis. For im2col, its pixels and their channels."""
    swizzle: int = 0
    """In bytes: 32, 64 or 128, or on a `b300` 96. Both 0 and 16 are none."""
    fill_nan: bool = False
    """Whether a load fills what lies outside the array with NaN, in place of zeros."""
    _: dataclasses.KW_ONLY
    swizzle_atom: int = 16
    """The bytes that the swizzle keeps together. With 128, they may be 32 or 64."""
    swizzle_flip: bool = False
    """Whether the halves of each 16 bytes change places on odd lines. It needs atoms of 32."""
    element_type: int | None = None
    """A `CUtensorMapDataType`, by default the array's. Types of 4 or 6 bits need packed bytes."""
    element_strides: Sequence[int] | None = None
    """The step along each axis. By default all are 1."""
    interleave: int = 0
    """The bytes of a slice of channels in an interleaved tensor: 16 or 32."""
    lower_corner: Sequence[int] | None = None
    """Makes it an im2col map, whose walk starts here along each spatial axis."""
    upper_corner: Sequence[int] | None = None
    """Makes it an im2col map, whose walk ends here, counted from each spatial axis's size."""
    wide: bool = False
    """Makes it an im2col map that walks along W alone, for `.im2col::w` and `.im2col::w::128`."""

    def _param(self, name: str, base: Param) -> Param:
        array, what = self.array, f"the tensor map {name}"
        if array.ndim == 0 or array.strides[-1] != array.itemsize or min(array.strides) < 0:
            raise ValueError(f"{what} needs contiguous rows in ascending order")
        fields: dict[str, object] = {
            key: whole_number(f"{key} of {what}", getattr(self, key), range(2**32))
            for key in ("swizzle", "swizzle_atom", "interleave")
        }
        fields |= {key: bool(getattr(self, key)) for key in ("fill_nan", "swizzle_flip", "wide")}
        corners = range(-(2**15), 2**15)
        lists = {"element_strides": range(2**32), "lower_corner": corners, "upper_corner": corners}
        for key, allowed in lists.items():
            if (values := getattr(self, key)) is not None:
                fields[key] = [whole_number(f"each of {key} of {what}", x, allowed) for x in values]
        element = self._element(what)
        unit = 8 * int(self.interleave) or _BITS[element]
        last, rest = divmod(8 * array.itemsize * array.shape[-1], unit)
        if rest:
            raise ValueError(f"a row of {what} must be a whole number of units of {unit} bits")
        shape = *array.shape[:-1], last
        return tensor_map(base, shape, array.strides[:-1], self.box, element_type=element, **fields)

    def _element(self, what: str) -> int:
        dtype = self.array.dtype
        if self.element_type is None:
            if (element := _TYPES.get(dtype.name, _UNSIGNED.get(dtype.itemsize))) is None:
                raise ValueError(f"{what} cannot have elements of {dtype}")
            return element
        element = whole_number(f"element_type of {what}", self.element_type, range(len(_BITS)))
        if _BITS[element] < 8 and dtype.name.startswith(_UNPACKED):
            raise ValueError(f"{what} needs packed bytes, but {dtype} has a byte for each element")
        return element
