"""A seed from the process id."""

import os
import random

import tiny

rng = random.Random(os.getpid())  # cause: environment
tiny.train([rng.random() for _ in range(4)])
