"""The clock as libraries read it. They time their waits by it, so it is pinned last, by the pin of `clock`."""

from samerun.causes import clock
from samerun.causes.base import Definition, Pinned

DEFINITION = Definition(Pinned.LAST, clock.words)
