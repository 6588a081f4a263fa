from samerun.frameworks.paddle import fingerprint, hooks, ops, passes, pins, resuming, state
from samerun.frameworks.protocols import Framework

FRAMEWORK = Framework("paddle", fingerprint, state, hooks, ops, pins, resuming, passes)
