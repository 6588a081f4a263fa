"""Keep account of a PaddleOCR config's keys, so that each is either honoured or reported."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from samerun.errors import ConfigError

T = TypeVar("T")


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A transform goes by its name, not by its place in the list."""
    if key.endswith(".transforms") and isinstance(value, list):
        for step in value:
            yield from _flattened(key, step if isinstance(step, dict) else {str(step): None})
    elif isinstance(value, dict) and value:
        for name, part in value.items():
            yield from _flattened(f"{key}.{name}".removeprefix("."), part)
    else:
        yield key, None if value in ("None", "", {}) else value


class Keys:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._left = dict(_flattened("", values))
        self._known: set[str] = set()
        self._reasons: dict[str, str] = {}
        self.values: dict[str, Any] = {"task": "detect"}
        """Our config, as far as it is filled in."""
        self.names: dict[str, str] = {}
        """PaddleOCR's key for each of ours."""
        self.notes: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        self._known.add(key)
        return default if (value := self._left.pop(key, None)) is None else value

    def checked(self, key: str, kind: type[T] | Annotated[Any, ...], default: Any = None) -> T | Any:
        if (value := self.take(key)) is None:
            return default
        try:
            return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise ConfigError(
                f"{key} is {value!r:.80}{', but' if cause.startswith('should') else ':'} {cause}."
            ) from None

    def choice(self, key: str, *supported: str, hint: str = "") -> str:
        """A key's value, which must be one of the choices. The first choice is the default."""
        value = self.take(key, supported[0])
        if found := next((name for name in supported if name.lower() == str(value).lower()), None):
            return found
        raise ConfigError(f"{key} is {value!s:.80}, which samerun does not have. It has {', '.join(supported)}.{hint}")

    def put(self, ours: str, value: Any, theirs: str | None = None) -> None:
        section, _, name = ours.rpartition(".")
        if value is not None:
            (self.values.setdefault(section, {}) if section else self.values)[name] = value
        if theirs is not None:
            self.names[ours] = theirs

    def move(self, theirs: str, ours: str, default: Any = None) -> Any:
        """Copy a PaddleOCR key's value to one of our keys. The value is checked later, with the rest of our config."""
        self.put(ours, value := self.take(theirs, default), theirs)
        return value

    def explain(self, reason: str, *keys: str) -> None:
        """Record why these keys have no effect."""
        self._reasons |= dict.fromkeys(keys, reason)

    def unused(self, ours: tuple[str, ...]) -> str:
        """The keys that nothing took, by their reason. `ours` may be suggested for a misspelt one."""
        known = {key.lower(): key for key in (*self._known, *self._reasons, *ours)}
        by_reason: dict[str, list[str]] = {}
        for key, value in self._left.items():
            if inner := min((taken for taken in self._known if taken.startswith(f"{key}.")), default=None):
                if value is not None:
                    raise ConfigError(f"{key} is {value!r:.80}, but should be a section, with keys such as {inner}.")
                continue
            close = difflib.get_close_matches(key.lower(), known, 1, 0.9)
            unknown = f"unknown; did you mean {known[close[0]]}?" if close else "samerun has no such setting"
            by_reason.setdefault(self._reasons.get(key, unknown), []).append(key)
        return "".join(f"\n  {', '.join(keys)}: {reason}" for reason, keys in by_reason.items())
