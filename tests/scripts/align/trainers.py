"""One training under Lightning or Accelerate. Each word on the command line switches on a setting or a fault."""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ON = set(sys.argv[1:]).__contains__
WORLD, ACCUMULATE = int(os.environ.get("WORLD_SIZE", 1)), 2 if ON("accumulate") else 1
torch.set_num_threads(1)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
training, held_out = (TensorDataset(torch.randn(count, 5), torch.randn(count, 1)) for count in (24, 8))
loader = DataLoader(training, 8 // WORLD // ACCUMULATE, shuffle=ON("shuffle"))


def with_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, _index):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            return loss / (ACCUMULATE if ON("divided-twice") else 1)  # blame: divided-twice

        def validation_step(self, batch, _index):
            self.log("error", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto", "max_epochs": 2}
    trainer = lightning.Trainer(accumulate_grad_batches=ACCUMULATE, gradient_clip_val=0.5, **options, **quiet)
    trainer.fit(Regression(), loader, DataLoader(held_out, 4 // WORLD))


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, batches, prepared = accelerator.prepare(net, optimizer, loader, schedule)
    for _ in range(2):
        for inputs, targets in batches:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    (prepared if ON("prepared-schedule") else schedule).step()  # blame: prepared-schedule
                    optimizer.zero_grad()


with_lightning() if ON("lightning") else with_accelerate()
