import datetime

import numpy as np
import paddle


class Sales(paddle.io.Dataset):
    def __init__(self, dated, shift):
        self.amounts = np.random.default_rng(0).uniform(1, 9, (40, 4)).astype("float32")
        self.amounts[20, 2] = -0.5  # a refund
        self.age = datetime.datetime.now().microsecond / 1e6 if dated else 0.5  # age: clock
        self.shift = shift

    def __len__(self):
        return len(self.amounts)

    def __getitem__(self, index):
        features = np.log(self.amounts[index] + self.shift)  # refund: data, step 2
        return features, np.float32([self.age * self.amounts[index, 0]])
