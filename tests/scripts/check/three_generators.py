"""Three generators, one of them drawn from inside a library, and a harmless draw before them."""

import random

import numpy as np
import tiny

run_name = random.randrange(10**9)
noise = [random.random() for _ in range(4)]  # cause: unseeded-rng
order = np.random.mtrand._rand.permutation(50)[:4]  # cause: unseeded-rng
private = np.random.default_rng()  # cause: unseeded-rng
tiny.train(noise + order + private.random(4))
