import numpy as np
import paddle


def batches(count, seed):
    rng = np.random.default_rng(seed)  # sampling: unseeded-rng
    for _ in range(count):
        features = rng.normal(size=(16, 5)).astype("float32")
        yield paddle.to_tensor(features), paddle.to_tensor(features[:, :1] * 2 + 1)
