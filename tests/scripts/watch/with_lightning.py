"""Lightning, which runs the forward and backward pass inside the optimizer's step."""

import os

import lightning
import torch


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Linear(4, 4, bias=False)

    def training_step(self, batch):
        return self.body(batch).square().sum(1).sqrt().mean()  # root: backward, step 2, row 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model, points = Regressor(), torch.randn(20, 4)
points[9] *= 0 if os.environ.get("FAULT") else 1
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=False, gradient_clip_val=1.0)
trainer.fit(model, torch.utils.data.DataLoader(points, batch_size=4))
print("final", model.body.weight.tolist())
