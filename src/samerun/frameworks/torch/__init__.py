from samerun.frameworks.protocols import Framework
from samerun.frameworks.torch import fingerprint, hooks, ops, passes, pins, resuming, state

FRAMEWORK = Framework("torch", fingerprint, state, hooks, ops, pins, resuming, passes)
