"""An idiom that reads a set without iterating over it in Python's way."""

import tiny

names = {f"name{i}" for i in range(12)}
print(sorted(names))
ids = dict.fromkeys(names)  # cause: hash-order
tiny.train([int(name[4:]) for name in ids])
