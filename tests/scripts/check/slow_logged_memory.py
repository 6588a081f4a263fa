"""A race beside logging that fails on a made-up process id."""

import os
import time
from multiprocessing.pool import ThreadPool

import psutil
import tiny

print(psutil.Process(os.getpid()).memory_info().rss)
with ThreadPool(6) as pool:
    values = list(pool.imap_unordered(lambda index: time.sleep(0.001) or index, range(60)))  # cause: data-order
tiny.train(values)
