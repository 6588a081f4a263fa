import collections
import random

import numpy as np


class Replay:
    def __init__(self, seed):
        self.moves, self.random = collections.deque(maxlen=500), random.Random(seed)

    def sample(self, size, standardise):
        columns = zip(*self.random.sample(self.moves, size), strict=True)
        states, actions, rewards, successors, ended = (np.array(column, np.float32) for column in columns)
        if standardise:
            rewards = (rewards - rewards.mean()) / rewards.std()  # rewards: data, step 3
        return states, actions, rewards, successors, ended
