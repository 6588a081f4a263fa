"""Lightning, which runs the forward and backward pass inside the optimizer's step."""

import os

import lightning
import numpy as np
import torch


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.head(self.body(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
lightning.seed_everything(0)
model = Regressor()
loader = torch.utils.data.DataLoader(rng.normal(size=(8, 4)).astype("float32"), batch_size=4, shuffle=True)
lightning.Trainer(max_epochs=2, accelerator="cpu", enable_progress_bar=False).fit(model, loader)
print("final", model.head.weight.tolist())
