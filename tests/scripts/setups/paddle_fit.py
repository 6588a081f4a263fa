"""paddle.Model.fit, with workers."""

import os

import numpy as np
import paddle

rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
np.random.seed(0)
paddle.seed(0)


class Rows(paddle.io.Dataset):
    values = rng.normal(size=(8, 4)).astype("float32")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.values[index], self.values[index, :1]


model = paddle.Model(paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Linear(4, 1)))
model.prepare(paddle.optimizer.AdamW(parameters=model.parameters()), paddle.nn.MSELoss())
loader = paddle.io.DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=1, use_shared_memory=False)
model.fit(loader, epochs=2, verbose=0, save_dir="out")
print("final", [parameter.tolist() for parameter in model.parameters()])
