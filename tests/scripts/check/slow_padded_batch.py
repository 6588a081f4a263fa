"""Padding that is never written."""

import numpy as np
import tiny

batch = np.empty((4, 300), "uint8")  # cause: uninitialized-memory
batch[:, :200] = 1
tiny.train(batch.sum(1))
