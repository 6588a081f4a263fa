"""Futures read as they complete."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import tiny


def load(index):
    time.sleep(0.001)
    return index


with ThreadPoolExecutor(6) as pool:
    futures = [pool.submit(load, index) for index in range(60)]
    values = [future.result() for future in as_completed(futures)]  # cause: data-order
tiny.train(values)
