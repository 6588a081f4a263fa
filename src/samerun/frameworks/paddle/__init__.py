"""The adapter of Paddle."""

from samerun.frameworks.paddle import fingerprint, generators, graphs, hooks, pins, state
from samerun.frameworks.protocols import Framework

FRAMEWORK = Framework("paddle", fingerprint, state, hooks, graphs, generators, pins)
