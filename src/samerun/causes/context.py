"""What the probe gives to a source, inside the user's process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from samerun.callsite import Site
from samerun.record.plan import Pins, Source

if TYPE_CHECKING:
    from samerun.frameworks.protocols import Framework as Framework
    from samerun.frameworks.protocols import GlobalGenerator as GlobalGenerator


class SeedSource(Protocol):
    """Seeds that stand in for entropy: equal from run to run, and other ones where the plan releases the source."""

    def draw(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """128 bits."""

    def small(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """A seed that every generator takes whole."""


class Context(Protocol):
    @property
    def pins(self) -> Pins:
        """In the fork of a preloader they change after the imports, all but `sources`. So read them at each use."""

    @property
    def on_new_plan(self) -> list[Callable[[], None]]:
        """These are called when the pins have changed. All actions for lines have been dropped by then."""

    @property
    def seeds(self) -> SeedSource: ...

    @property
    def forked(self) -> bool:
        """This process is a fork of another."""

    @property
    def created(self) -> Mapping[str, int]:
        """The paths that the main thread has written, in order."""

    def sight(
        self, source: Source, site: Site | None, what: str, *, direct: bool = True, pinned: bool = True, value: str = ""
    ) -> None:
        """Report that a line has touched the source. The fields are those of `Sighting`."""

    def after_import(self, name: str, action: Callable[[], None]) -> None: ...

    def with_framework(self, action: Callable[[Framework], None]) -> None:
        """Call `action` for torch and for Paddle, once the script has imported it."""

    def before_line(self, action: Callable[[Site, int], None]) -> None:
        """Call `action` with each line of the user's, on its first visits, and their number so far. It is slow."""

    def after_line(self, action: Callable[[Site | None, FrameType], None]) -> None:
        """The same once the line has run, or with None after lines that were not watched."""
