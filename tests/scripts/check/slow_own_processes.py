"""Producer processes that share a queue."""

import multiprocessing
import time

import tiny


def produce(shard, results):
    for index in range(shard, 80, 4):
        time.sleep(0.002)
        results.put(index)


context = multiprocessing.get_context("fork")
results = context.Queue()
for shard in range(4):
    context.Process(target=produce, args=(shard, results)).start()  # cause: data-order
tiny.train([results.get() for _ in range(80)])
