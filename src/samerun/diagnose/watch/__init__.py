"""`samerun watch`: find the op that made the value which ruined a run.

The first run is the user's real training. Where it is safe, the probe replays a faulty step there, traced op by op.
Otherwise `rewind` lays out the files as that run found them, and `reruns` repeats the run with the same entropy and
clock readings. A rerun confirms its finding if its losses and gradient norms match the first run's at every step before
the fault, and it then has the same fault.

The blame goes to the op that made a non-finite value from finite inputs, provided that the value reaches the harmed
tensor. An infinite constant is a mask, so the op that turns it into NaN is blamed instead. `probe/watch/taint.py` has
these rules.
"""
