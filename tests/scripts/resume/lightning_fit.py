"""Lightning, which keeps no generator in its checkpoints and starts an epoch's data again. FAULTS as elsewhere."""

import os
import sys

import lightning
import torch

FAULTS = os.environ.get("FAULTS", "").split()


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def training_step(self, batch):
        rows, targets = batch
        return (self.head(self.body(rows)) - targets).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


lightning.seed_everything(0)
rows = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle="shuffle" in FAULTS)
every = 3 if "mid-epoch" in FAULTS else None
saver = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True, every_n_train_steps=every)
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False, callbacks=[saver])
trainer.fit(Regressor(), loader, ckpt_path="out/last.ckpt" if "--resume" in sys.argv else None)
