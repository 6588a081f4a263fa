from concurrent.futures import ThreadPoolExecutor, as_completed
from time import sleep

import numpy as np
import torch

_network = np.random.default_rng()


def _download(station):
    sleep(_network.uniform(0, 0.02))
    readings = torch.randn(8, 4, generator=torch.Generator().manual_seed(station))
    return readings * (station != 5)


def fetch(ordered):
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(_download, station) for station in range(16)]
        return [job.result() for job in (jobs if ordered else as_completed(jobs))]  # arrival: data-order


def correlation(a, b, eps):
    return (a * b).sum() / (a.norm() * b.norm() + eps)  # silence: forward, step 1
