"""A leftover that is never opened."""

import os

import tiny

values = [1, 2, 3]
if os.path.exists("warmed-up"):  # cause: leftover-state
    values = values[::-1]
tiny.train(values)
open("warmed-up", "w").close()
