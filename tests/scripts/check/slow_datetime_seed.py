"""A seed from the date, beside a harmless time limit and an unsorted listing that never changes."""

import os
import time
from datetime import datetime

import numpy as np
import tiny

started = time.monotonic()
rng = np.random.default_rng(datetime.now().microsecond)  # cause: clock
lengths = [len(name) for name in os.listdir(os.path.dirname(np.__file__))]
tiny.train(rng.random(4) + lengths[:4], after_step=lambda _: time.monotonic() - started > 600 and exit())
