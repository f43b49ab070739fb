"""Keeping extents symbolic through `len`, `int`, `math` and NumPy, which would pin them.

While a model is exported, a module whose traced code pinned an extent with one of these functions
has it replaced. Given an extent, the stand-in makes an expression or a traced tensor. Given
anything else, it is the original.
"""

import builtins
import contextlib
import functools
import linecache
import math
import operator
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from lamina.ir import dtypes
from lamina.ir.extents import SYMBOLIC, Scope, as_extent, greatest, least, same
from lamina.ir.extents.numbers import call, expressions_in
from lamina.ir.primitives.elementwise import cast
from lamina.ir.primitives.leaves import Iota, as_tensor
from lamina.ir.primitives.movement import broadcast
from lamina.ir.tensor import Tensor

Namespace = dict[str, Any]


class StandInScope(Scope):
    """Stand-ins act on the extents of these scopes alone, and so on no other thread's traces."""


def _typed(x: Any, dtype: Any) -> Tensor:
    return as_tensor(x) if dtype is None else cast(as_tensor(x), dtypes.canonical(dtype))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    extents = shape if isinstance(shape, tuple | list) else [shape]
    return broadcast(_typed(fill_value, dtype), tuple(map(as_extent, extents)))


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    is_whole = all(isinstance(n, int | np.integer) for n in (start, stop, step))
    count = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    positions = Iota((greatest(count, 0),))()
    return _typed(
        positions if same((start, step), (0, 1)) and is_whole else start + positions * step, dtype
    )


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    return _typed(_arange(N)[:, None] + k >= _arange(N if M is None else M), dtype)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    return _typed(_arange(N)[:, None] + k == _arange(N if M is None else M), dtype)


def _array(object: Any, dtype: Any = None) -> Tensor:
    if not isinstance(object, tuple | list):
        return _typed(object, dtype)
    return _typed(np.stack([_array(entry) for entry in object]), dtype)


def _extremum(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: function(*(numbers[0] if len(numbers) == 1 else numbers))


_REAL = {name: functools.partial(call, getattr(math, name)) for name in ("sqrt", "exp", "log")}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    len: lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    min: _extremum(least),
    max: _extremum(greatest),
    **{getattr(math, name): function for name, function in _REAL.items()},
    math.pow: lambda a, b: (a * 1.0) ** b,
    np.arange: _arange,
    np.array: _array,
    np.asarray: _array,
    np.eye: _eye,
    np.full: _full,
    np.ones: lambda shape, dtype=float: _full(shape, 1, dtype),
    np.prod: math.prod,
    np.tri: _tri,
    np.zeros: lambda shape, dtype=float: _full(shape, 0, dtype),
}
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): function for name, function in _REAL.items()},
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.minimum: least,
    np.maximum: greatest,
    np.floor: lambda x: math.floor(x) * (1 if isinstance(x, int) else 1.0),
    np.ceil: lambda x: math.ceil(x) * (1 if isinstance(x, int) else 1.0),
}


def ufunc(function: np.ufunc, inputs: tuple[Any, ...]) -> Any:
    """`np.sqrt(n)` as an expression, and `array / n` as a tensor."""
    if function in _ON_NUMBERS and all(np.isscalar(x) or type(x) in SYMBOLIC for x in inputs):
        return _ON_NUMBERS[function](
            *[x.item() if isinstance(x, np.generic) else x for x in inputs]
        )
    if any(isinstance(x, np.ndarray) for x in inputs):
        return function(*[as_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs])
    return None


def _holds_extent(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_extent, value))
    return any(isinstance(x.scope, StandInScope) for x in expressions_in(value))


def _stand_in(original: Any) -> Any:
    """What takes the place of a function or a module. Any other object is its own."""
    if original is np or original is math:
        return _Module(original)
    if (function := next((f for each, f in _FUNCTIONS.items() if each is original), None)) is None:
        return original

    def stand_in(*arguments: Any, **options: Any) -> Any:
        is_length = original is len and len(arguments) == 1 and isinstance(arguments[0], Tensor)
        if _holds_extent(arguments[0].shape[:1] if is_length else (*arguments, *options.values())):
            with contextlib.suppress(TypeError):  # the original takes more options, and pins
                return function(*arguments, **options)
        return original(*arguments, **options)

    return stand_in


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name))


class _Conversion(type):
    """The class of the stand-ins for `int` and `float`, which also serve as types and dtypes."""

    original: type
    convert: Callable[[Any], Any]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) in SYMBOLIC and _holds_extent(arguments):
            return cls.convert(arguments[0])
        return cls.original(*arguments, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.original)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.original)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


def _conversion(kind: type, convert: Callable[[Any], Any]) -> type:
    attributes = {"original": kind, "convert": convert, "dtype": np.dtype(kind)}
    return _Conversion(kind.__name__, (kind,), attributes)


_CONVERSIONS = {"int": _conversion(int, math.trunc), "float": _conversion(float, lambda x: x * 1.0)}


def _tests_identity(frame: FrameType, name: str) -> bool:
    """Whether the module may say `type(x) is int`, to which no stand-in can give the answer."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return not source or bool(re.search(rf"\bis\s+(not\s+)?{name}\b|\b{name}\s+is\b", source))


def _functions(namespace: Namespace, names: Iterable[str]) -> Namespace:
    originals = {name: namespace.get(name, getattr(builtins, name, None)) for name in names}
    return {name: new for name, x in originals.items() if (new := _stand_in(x)) is not x}


_lock = threading.RLock()


class StandIns:
    """Those that the traces of one model have been found to need."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[Namespace, Namespace]] = {}
        self.has_grown = False
        """Whether there are more than were last installed."""

    def note(self, frame: FrameType) -> None:
        """`frame` caused a guard. If it uses what has a stand-in, its module gets them."""
        namespace, names = frame.f_globals, frame.f_code.co_names
        wanted = {
            name: stand_in
            for name, stand_in in _CONVERSIONS.items()
            if name in names and name not in namespace and not _tests_identity(frame, name)
        }
        if wanted or _functions(namespace, names):
            chosen = self._modules.setdefault(id(namespace), (namespace, {}))[1]
            wanted |= _functions(namespace, [*namespace, "len", "min", "max"])
            self.has_grown |= not wanted.keys() <= chosen.keys()
            chosen.update(wanted)

    def serves(self, frame: FrameType) -> bool:
        return id(frame.f_globals) in self._modules

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.has_grown = False
        with _lock, contextlib.ExitStack() as stack:  # or one export could restore another's
            for namespace, chosen in self._modules.values():
                for name, stand_in in chosen.items():
                    if name in namespace:
                        stack.callback(namespace.__setitem__, name, namespace[name])
                    else:
                        stack.callback(namespace.pop, name)
                    namespace[name] = stand_in
            yield
