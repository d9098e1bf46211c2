"""Objects of well-known libraries whose pickles hold addresses, caches or unset bytes.

None of these libraries is imported here: an object's class shows that its library is loaded.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from blake3 import blake3

_PIECE_ITEMS = 1 << 16

# Attributes of classes that follow from the others, or that fill as the class is used.
DERIVED = frozenset(
    (
        *("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__static_attributes__"),
        *("_abc_impl", "_value2member_map_", "_hashable_values_"),
        *("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"),
        *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
        *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__"),
    )
)

# In an imported module these count by their class alone, since each worker makes its own.
PER_PROCESS = frozenset(
    (
        *("random.Random", "numpy.RandomState", "numpy.Generator", "numpy.BitGenerator"),
        *("torch.Generator", "os._Environ", "logging.Handler", "_io._IOBase", "queue.Queue"),
        *("threading.Thread", "threading.Condition", "concurrent.Executor", "concurrent.Future"),
        *("multiprocessing.SemLock", "loguru.Logger", "rich.Console", "itertools.count"),
    )
)


def family_of(kind: type) -> list[str]:
    """The class and its bases, each as its top package and its name."""
    return [f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__]


def is_seeded_hash(function: Any) -> bool:
    """The `__hash__` that attrs writes holds a number that differs from process to process."""
    return function.__name__ == "__hash__" and function.__code__.co_filename.startswith("<attrs ")  # type: ignore[no-any-return]


def _array(array: Any) -> Iterator[object]:
    is_by_column = array.flags.f_contiguous and not array.flags.c_contiguous
    yield from (array.dtype, array.shape, is_by_column)
    if array.dtype.names:  # the gaps between fields are unset
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.hasobject or array.dtype.kind == "T":
        yield array.tolist()
    elif array.size and array.itemsize:
        yield Buffers(_pieces(array.T if is_by_column else array))


def _pieces(array: Any) -> Iterator[Any]:
    numpy = sys.modules["numpy"]
    is_padded = array.dtype.char in "gG" and numpy.finfo(array.dtype).nmant == 63
    pieces = [numpy.asarray(array).reshape(-1)] if array.flags.c_contiguous else None
    flags = ["external_loop", "buffered"]
    for piece in pieces or numpy.nditer(array, flags, order="C", buffersize=_PIECE_ITEMS):
        data = numpy.ascontiguousarray(piece).view("u1")
        yield data.reshape(-1, 16)[:, :10].copy() if is_padded else data  # x86's long double


def _frame(frame: Any) -> Iterator[object]:
    """Column by column, as pandas regroups the columns in memory when it sees fit."""
    yield from (frame.columns.copy(), frame.index.copy(), frame.attrs)
    yield frame.flags.allows_duplicate_labels
    for _, column in frame.items():
        is_plain = isinstance(column.dtype, sys.modules["numpy"].dtype)
        yield column.to_numpy() if is_plain else column.array


def _storage(storage: Any) -> Iterator[object]:
    yield str(storage.device)
    if storage.device.type != "meta" and storage.nbytes():
        held = storage.cpu()
        yield Buffers([(ctypes.c_ubyte * held.nbytes()).from_address(held.data_ptr())]).digest()


def _typed_storage(storage: Any) -> Iterator[object]:
    yield str(storage.dtype)
    yield from _storage(storage._untyped_storage)


def _compiled(function: Any) -> Iterable[object]:
    fixed = () if getattr(function, "_can_compile", True) else function.nopython_signatures
    return function.py_func, function.targetoptions, str(function.locals), str(fixed)


def _vectorised(function: Any) -> Iterable[object]:
    return *_compiled(function._dispatcher), function.identity, function._frozen and function.types


def _tree(tree: Any) -> Iterable[object]:
    return tree.data, tree.leafsize, tree.boxsize, tree.indices, tree.size


def _validated(call: Any) -> Iterable[object]:
    return call.function, call.config_wrapper.config_dict, call.validate_return


class Buffers:
    """Bytes that count as if they were joined."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces = pieces

    def digest(self) -> bytes:
        hasher = blake3()
        for piece in self._pieces:
            hasher.update(piece if type(piece) is bytes else memoryview(piece).cast("B"))
        return hasher.digest()


# What counts of an object of exactly this class.
PARTS: dict[str, Callable[[Any], Iterable[object]]] = {
    "numpy.ndarray": _array,
    "numpy.memmap": _array,
    "pandas.DataFrame": _frame,
    "torch.UntypedStorage": _storage,
    "torch.TypedStorage": _typed_storage,
    "numpy.MaskedArray": lambda it: (it.data, it.mask, it.fill_value, it.hardmask),
    "scipy.KDTree": _tree,
    "scipy.cKDTree": _tree,
    "numba.CPUDispatcher": _compiled,
    "numba.DUFunc": _vectorised,
    "pydantic.Decorator": lambda it: (it.cls_var_name, it.func, it.info),
    "pydantic.ValidateCallWrapper": _validated,
}
