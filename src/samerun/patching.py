"""Ways to put a function in front of another one inside the user's process, and to keep notes on its objects."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from samerun.callsite import is_users

if TYPE_CHECKING:
    from typing_extensions import override as override
else:

    def override(method):
        """For mypy alone. `typing` has it only from Python 3.12, and the probe should not import a backport."""
        return method


T = TypeVar("T")
Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

# Slot numbers from CPython's typeslots.h, which is part of the stable ABI.
_SLOTS = {"__call__": 50, "__iter__": 62}
_TYPE_OBJECT_WORDS = 48


class ByIdentity(Generic[T]):
    """Values for the user's objects, for as long as those live. An attribute would end up in what the script saves.

    The keys are never compared, which tensors would do by value.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, thing: Any) -> T | None:
        entry = self._entries.get(id(thing))
        return entry[1] if entry is not None and entry[0]() is thing else None

    def put(self, thing: Any, value: T) -> T:
        key, entries = id(thing), self._entries
        entries[key] = weakref.ref(thing, lambda _: entries.pop(key, None)), value
        return value

    def drop(self, thing: Any) -> None:
        self._entries.pop(id(thing), None)

    def items(self) -> list[tuple[Any, T]]:
        entries = self._entries.copy().values()  # a key may be freed at any moment
        return [(thing, value) for reference, value in entries if (thing := reference()) is not None]


class _StandIn(functools.partial[Any]):
    """Like the built-in function that it replaces, it pickles by name and does not bind as a method."""

    place: str

    def __get__(self, instance: object, owner: type | None = None) -> _StandIn:
        return self

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self.place,)


def _stand_in(module: ModuleType, name: str, original: Function, wrap: Wrap) -> Function:
    stand_in = _StandIn(wrap(original))
    stand_in.place = f"{module.__name__}:{name}"
    return functools.update_wrapper(stand_in, original)


def replace(owner: Any, name: str, wrap: Wrap) -> None:
    """Replace `owner.name` by `wrap(owner.name)`, if this version of the owner has it."""
    if (original := getattr(owner, name, None)) is None:
        return
    if isinstance(owner, ModuleType) and isinstance(original, BuiltinFunctionType):
        setattr(owner, name, _stand_in(owner, name, original, wrap))
        return
    replacement = functools.update_wrapper(wrap(original), original)
    if isinstance(owner, ModuleType):  # pickle finds a function through these
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    setattr(owner, name, replacement)


def replace_below(cls: type[Any], name: str, wrap: Wrap) -> None:
    """Replace a method wherever `cls`, or a class derived from it so far, defines it."""
    if name in vars(cls):
        replace(cls, name, wrap)
    for subclass in cls.__subclasses__():
        replace_below(subclass, name, wrap)


def before(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Call `action` with the arguments of each call of `owner.name`, in the classes derived from `owner` too."""

    def announcing(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            action(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    (replace_below if isinstance(owner, type) else replace)(owner, name, announcing)


def after_init(cls: type, built: Callable[[Any], None]) -> None:
    """Call `built` with each new instance. The constructors of a class and of its bases each report it."""

    def announcing(original: Function) -> Function:
        def initialize(instance: Any, *args: Any, **kwargs: Any) -> None:
            original(instance, *args, **kwargs)
            built(instance)

        return initialize

    replace_below(cls, "__init__", announcing)


def announce(owner: Any, name: str, position: int, keywords: tuple[str, ...], notify: Callable[[Any], None]) -> None:
    """Before each call of `owner.name`, pass one of its arguments to `notify`, however it was given."""

    def announcing(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            notify(args[position] if len(args) > position else next(filter(None, map(kwargs.get, keywords)), None))
            return original(*args, **kwargs)

        return call

    replace(owner, name, announcing)


def replace_for_user(module: ModuleType, name: str, wrap: Wrap) -> None:
    """Like `replace`, but only the user's own code gets the replacement.

    Libraries look functions up by identity (`torch.device`, TorchScript, Numba) and would not know a wrapper.
    """
    if (original := getattr(module, name, None)) is None:
        return
    stand_in, attributes = _stand_in(module, name, original, wrap), vars(module)

    def get(_module: ModuleType) -> Any:
        if name not in attributes:
            raise AttributeError(name)  # the module's own `__getattr__` is asked next
        value = attributes[name]
        return stand_in if value is original and is_users(sys._getframe().f_back) else value

    def delete(_module: ModuleType) -> None:
        if name not in attributes:
            raise AttributeError(name)
        del attributes[name]

    # A property costs nothing when any other name is looked up, as `torch.` is millions of times.
    two_faced = property(get, lambda _module, value: attributes.update({name: value}), delete)
    base = type(module)
    # Without a `__getattr__` in its class, a recent CPython may read a module's dictionary past any property.
    missing = getattr(base, "__getattr__", base.__getattribute__)
    module.__class__ = type(base.__name__, (base,), {name: two_faced, "__getattr__": missing})


def set_on_builtin(cls: type, name: str, value: object) -> None:
    """Set an attribute of a type written in C, which `setattr` refuses."""
    gc.get_referents(cls.__dict__)[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def replace_slot(cls: type, name: str, wrap: Wrap) -> bool:
    """Replace `__iter__` or `__call__` of a type written in C. False if this interpreter's layout is not as expected.

    The C slot is pointed at CPython's own dispatcher for Python classes, which looks the method up by name.
    """
    with contextlib.suppress(AttributeError):
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
            ("PyType_GetSlot", ctypes.pythonapi)
        )
        replacement = wrap(next(vars(base)[name] for base in cls.__mro__ if name in vars(base)))
        model = type("Model", (), {name: replacement})
        dispatcher = get_slot(model, _SLOTS[name])
        model_words, words = ((ctypes.c_void_p * _TYPE_OBJECT_WORDS).from_address(id(each)) for each in (model, cls))
        places = [index for index, word in enumerate(model_words) if word == dispatcher]
        if len(places) == 1 and words[places[0]] == get_slot(cls, _SLOTS[name]):
            set_on_builtin(cls, name, replacement)
            words[places[0]] = dispatcher
            return True
    return False
