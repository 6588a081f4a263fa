"""An allocation that no wrapper sees."""

import numpy as np
import tiny

scraps = [[object() for _ in range(700)] for _ in range(50)]
del scraps[::2]
values = np.ndarray(4000, "uint8")  # cause: uninitialized-memory
tiny.train(values.reshape(4, -1).sum(1))
