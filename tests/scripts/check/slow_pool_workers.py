"""Python reseeds `random` in forked workers, although the parent seeded it."""

import multiprocessing
import random

import tiny


def augment(index):
    return index + random.random()  # cause: unseeded-rng


random.seed(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    tiny.train(pool.map(augment, range(4)))
