"""A prefetcher made of threads and a queue."""

import queue
import threading
import time

import tiny

tasks, results = queue.Queue(), queue.Queue(maxsize=2)
for index in range(60):
    tasks.put(index)


def work():
    while not tasks.empty():
        index = tasks.get()
        time.sleep(0.001)
        results.put(index)


for _ in range(6):
    threading.Thread(target=work, daemon=True).start()  # cause: data-order
tiny.train([results.get() for _ in range(60)])
