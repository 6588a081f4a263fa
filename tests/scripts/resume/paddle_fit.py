"""paddle.Model.fit with a loader that numpy's global generator shuffles. FAULTS as elsewhere."""

import glob
import os
import sys

import numpy as np
import paddle

FAULTS = os.environ.get("FAULTS", "").split()
paddle.seed(0)
np.random.seed(0)
values = np.random.normal(size=(12, 4)).astype("float32")
rows = paddle.io.TensorDataset([paddle.to_tensor(values), paddle.to_tensor(values[:, :1])])
model = paddle.Model(paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Tanh(), paddle.nn.Linear(4, 1)))
model.prepare(paddle.optimizer.Momentum(0.1, parameters=model.parameters()), paddle.nn.MSELoss())
done = 0
if "--resume" in sys.argv:
    done = len(glob.glob("out/[0-9].pdparams"))
    model.load(f"out/{done - 1}", reset_optimizer="optimizer" in FAULTS)
loader = paddle.io.DataLoader(rows, batch_size=4, shuffle="shuffle" in FAULTS)
model.fit(loader, epochs=4 - done, verbose=0, save_dir="out")
