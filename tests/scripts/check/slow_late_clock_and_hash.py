"""One cause from the start, and one that appears only after an epoch."""

import random
import time

import tiny

started = time.time()
words = {f"word{i}" for i in range(12)}
print(len(sorted(words)))
buckets = [hash(word) % 97 for word in sorted(words)]  # cause: hash-order
random.seed(time.time_ns())  # cause: clock
tiny.train(buckets[:6] + [random.random() for _ in range(3)])
assert time.time() - started < 3600
