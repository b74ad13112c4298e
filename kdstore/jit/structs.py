"""Structs: records in raw memory, which Python and kernels share. Declaring one does not import Numba.

In a kernel, a struct's fields are read and written in place, its class attributes are constants, and its methods are
compiled for its class. So a subclass specialises every kernel that it is given to, at no cost when that runs.
"""

import ctypes
import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeVar, cast, get_type_hints

import numpy as np

from kdstore.jit import debug

if TYPE_CHECKING:
    from _ctypes import _PyCStructType
else:
    _PyCStructType = type(ctypes.Structure)

Function = TypeVar("Function", bound=Callable[..., Any])
SomeStruct = TypeVar("SomeStruct", bound="Struct")

# In annotations: a pointer to anything, and pointers to particular numbers. `Annotated[Any, S]` points to structs.
Pointer = Any
Bytes = Annotated[Any, np.uint8]
Int32s = Annotated[Any, np.int32]
Int64s = Annotated[Any, np.int64]
Float32s = Annotated[Any, np.float32]
Float64s = Annotated[Any, np.float64]
# Narrow fields.
Int8 = Annotated[int, np.int8]
Int16 = Annotated[int, np.int16]
Int32 = Annotated[int, np.int32]
Lanes = Any  # a vector: see `simd`

_HUGE_PAGE, _MOST_WASTE = 2 << 20, 0.25
# An array object and a ctypes object both begin with their data pointer.
DATA_AT = object.__basicsize__
# All of memory from its second word on, so that reading that pointer is one subscript.
_bytes = memoryview((ctypes.c_int64 * 2**56).from_address(8)).cast("B")
_words, _DATA_WORD = _bytes.cast("q"), DATA_AT // 8 - 1


class PointerTo(NamedTuple):
    item: Any  # a NumPy scalar type, or a struct's class


class _PointerField:
    """Stores the address of an array or a struct, and keeps that alive. Reading the field gives it back."""

    __slots__ = "_name", "_store"

    def __init__(self, name: str, address: Any) -> None:
        self._name, self._store = name, address.__set__

    def __set__(self, struct: "Struct", value: Any) -> None:
        struct.__dict__[self._name] = value
        self._store(struct, value if type(value) is int else _words[id(value) // 8 + _DATA_WORD])


class _StructClass(_PyCStructType):
    fields: dict[str, tuple[int, Any]]  # each one's offset, and its NumPy scalar type, `PointerTo` or struct class
    dtype: np.dtype[Any]

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        hints = get_type_hints(cls, include_extras=True)
        own = [name for name in inspect.get_annotations(cls) if getattr(hints[name], "__origin__", 0) is not ClassVar]
        kinds = {name: _kind_of(hints[name]) for name in own}
        cls._fields_ = [(name, np.ctypeslib.as_ctypes_type(_stored(kind))) for name, kind in kinds.items()]
        inherited = {name: field for name, field in cls.fields.items() if name not in vars(cls)}
        cls.fields = {**inherited, **{name: (getattr(cls, name).offset, kind) for name, kind in kinds.items()}}
        for name, kind in kinds.items():
            if _stored(kind) is not kind:
                setattr(cls, name, _PointerField(name, getattr(cls, name)))
        offsets, formats = [at for at, _ in cls.fields.values()], [_stored(kind) for _, kind in cls.fields.values()]
        layout = {"names": list(cls.fields), "formats": formats, "offsets": offsets}
        cls.dtype = np.dtype({**layout, "itemsize": ctypes.sizeof(cast("type[Struct]", cls))})  # type: ignore[call-overload]
        BY_DTYPE.setdefault(cls.dtype, cls)
        BY_NAME[name_of(cls)] = cls


BY_DTYPE: dict[np.dtype[Any], Any] = {}
BY_NAME: dict[str, Any] = {}


def name_of(struct: type) -> str:
    return f"{struct.__module__}.{struct.__qualname__}"


def member(struct: type, name: str) -> Any:
    """Return a struct's field, constant or method, or raise an error that names both."""
    if not hasattr(struct, name):
        raise AttributeError(f"the struct {struct.__name__} has no field {name!r}")
    return getattr(struct, name)


def _kind_of(hint: Any) -> Any:
    if hint in (int, bool, float):
        return np.float64 if hint is float else np.int64
    if isinstance(hint, _StructClass):
        return hint
    return hint.__metadata__[0] if hint.__origin__ is int else PointerTo(hint.__metadata__[0])


def _stored(kind: Any) -> Any:
    return np.int64 if isinstance(kind, (PointerTo, _StructClass)) else kind


class Struct(ctypes.Structure, metaclass=_StructClass):
    """Annotate the fields. An array of such structs has the class's `dtype`."""

    fields: ClassVar[dict[str, tuple[int, Any]]] = {}
    is_frozen: ClassVar[bool] = False  # whether kernels may take it that its fields never change

    set = ctypes.Structure.__init__

    if debug.IS_ON and not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            field = member(type(self), name)
            if not isinstance(field, _PointerField) or type(value) is int:
                return ctypes.Structure.__setattr__(self, name, value)
            item = kind.item if isinstance(kind := self.fields[name][1], PointerTo) else kind
            if not isinstance(value, item):
                debug.check_dtype(f"{type(self).__name__}.{name}", item, getattr(value, "dtype", type(value)))
            field.__set__(self, debug.tagged(value))
            vars(self)[name] = value


def specialised(struct: type[SomeStruct], *traits: type, **constants: Any) -> type[SomeStruct]:
    """Return the subclass that has these constants, which may take the place of fields. Each has its own kernels.

    Traits are further base classes, which add no fields.
    """
    parts = struct, *traits, *constants.values()
    name = "_".join(getattr(part, "__name__", str(part)) for part in parts)
    found = BY_NAME.get(f"{struct.__module__}.{name}")
    members = {"__module__": struct.__module__, **constants}
    return cast("type[SomeStruct]", found or type(name, (struct, *traits), members))


def out_of_line(method: Function) -> Function:
    """Mark a method that is too large to copy into each caller, as others are."""
    vars(method)["is_out_of_line"] = True
    return method


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Return where the array's data starts. It is much quicker than `array.ctypes.data`."""
    return _words[id(array) // 8 + _DATA_WORD]


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of memory that the caller keeps alive."""
    start = (address & debug.ADDRESS_MASK) - 8
    return _bytes[start : start + size]


def aligned(count: int, dtype: type = np.float64, step: int = 64) -> np.ndarray[Any, Any]:
    """Return an empty array of 8-byte numbers that starts on a cache line, or on another multiple of `step` bytes."""
    array: np.ndarray[Any, Any] = np.empty(count + step // 8, dtype)
    return array[-address_of(array) % step // 8 :][:count]


def quick_to_fill(shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray[Any, Any]:
    """Return an empty array of 8-byte numbers: in whole huge pages, if it nearly fills them and NumPy can have them.

    Faulting small pages in would take a fifth of a batch's time. NumPy asks for huge ones from 4 MiB on.
    """
    count = math.prod(shape)
    spare = -count % (_HUGE_PAGE // 8)
    if spare >= count * _MOST_WASTE:
        return np.empty(shape, dtype)
    return aligned(count + spare, dtype, _HUGE_PAGE)[:count].reshape(shape)
