"""The adapter of torch."""

from torch import __version__ as _version

from samerun.errors import SamerunError
from samerun.frameworks.protocols import Framework

_OLDEST = "2.3"
# Before the imports below, which would fail in an older torch without saying why. It compares as a version.
if _version < _OLDEST:
    raise SamerunError(f"samerun needs torch {_OLDEST} or newer, and this is {_version}: pip install -U torch")

from samerun.frameworks.torch import fingerprint, generators, graphs, hooks, pins, state  # noqa: E402

FRAMEWORK = Framework("torch", fingerprint, state, hooks, graphs, generators, pins)
