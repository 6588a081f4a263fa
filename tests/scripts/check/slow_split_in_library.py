"""scikit-learn draws from numpy's global generator without calling any function of `numpy.random`."""

import numpy as np
import tiny
from sklearn.model_selection import train_test_split

values, _ = train_test_split(np.arange(40), test_size=0.5)  # cause: unseeded-rng
tiny.train(values)
