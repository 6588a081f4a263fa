"""One small regression, fitted by each of the three libraries that the guard has a callback for.

Each `fit` takes batches, and returns the weights, buffers and optimizer state as lists. The libraries are imported
late, since that takes seconds.
"""

import importlib
import math

import numpy as np
import torch

SIZE = 4
SCALE = 2.0**40
"""Far more than float16 gradients bear, so a scaler has to overflow its way down."""


def batches(seeds, bad=(), spike=()):
    def batch(seed):
        x = np.random.default_rng(seed).normal(size=(SIZE, 3)).astype("float32")
        return x * np.float32(math.nan if seed in bad else 1), x[:, :1] * np.float32(300 if seed in spike else 1)

    return [batch(seed) for seed in seeds]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1))


class Regressor(torch.nn.Module):
    def __init__(self, half=False):
        super().__init__()
        self.net, self.in_half = network(), half

    def forward(self, x, y):
        with torch.autocast("cpu", torch.float16, enabled=self.in_half):
            return {"loss": (self.net(x).float() - y).square().mean()}


def plain(model, optimizer):
    slots = [value for state in optimizer.state_dict()["state"].values() for value in state.values()]
    return [tensor.tolist() for tensor in (*model.state_dict().values(), *slots)]


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=SCALE, backoff_factor=2**-5)


class HuggingFace:
    module = "samerun.integrations.transformers"

    def __init__(self, folder):
        self.folder = folder

    def guard(self, **options):
        return importlib.import_module(self.module).GuardCallback(**options)

    def trainer(self, data, guard, *, accumulate=1, amp=False, save=False, model=None, **settings):
        import transformers

        rows = [{"x": x, "y": y} for xs, ys in data for x, y in zip(xs, ys, strict=True)]
        arguments = {
            "output_dir": str(self.folder), "per_device_train_batch_size": SIZE, "num_train_epochs": 1,
            "gradient_accumulation_steps": accumulate, "train_sampling_strategy": "sequential", "learning_rate": 0.01,
            "lr_scheduler_type": "constant", "weight_decay": 0.1, "max_grad_norm": 0, "save_steps": 1,
            "save_strategy": "steps" if save else "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True,
        }  # fmt: skip
        arguments = transformers.TrainingArguments(**arguments | settings)
        callbacks = [guard] if guard else []
        trainer = transformers.Trainer(model or Regressor(amp), arguments, train_dataset=rows, callbacks=callbacks)
        if amp:  # as Accelerate does with fp16=True, but only on a GPU
            trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler(), True
        return trainer

    def fit(self, data, guard=None, *, resume=None, **options):
        trainer = self.trainer(data, guard, **options)
        trainer.train(resume and str(self.checkpoint(resume)))
        return plain(trainer.model, trainer.optimizer)

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"


class Lightning(HuggingFace):
    module = "samerun.integrations.lightning"

    def trainer(self, guard, *, accumulate=1, amp=False, save=False, package="lightning.pytorch", **settings):
        library = importlib.import_module(package)
        saver = library.callbacks.ModelCheckpoint(self.folder, "{step}", save_top_k=-1, every_n_train_steps=1)
        return library.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=accumulate, enable_checkpointing=save,
            callbacks=[guard] * bool(guard) + [saver] * save, logger=False, enable_progress_bar=False,
            plugins=[library.plugins.MixedPrecision("16-mixed", "cpu", scaler())] if amp else None,
            enable_model_summary=False, **settings,
        )  # fmt: skip

    def model(self, package="lightning.pytorch", **optimizer):
        class Module(importlib.import_module(package).LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def training_step(self, batch):
                return None if batch[0] is None else (self.net(batch[0]).float() - batch[1]).square().mean()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), 0.01, **optimizer)

        return Module()

    def fit(self, data, guard=None, *, resume=None, model=None, **options):
        trainer, model = self.trainer(guard, **options), model or self.model()
        # After a resume within an epoch, Lightning counts on but starts the loader again.
        data = data[resume:] + data[:resume] if resume else data
        loader = torch.utils.data.DataLoader(data, batch_size=None)
        trainer.fit(model, loader, ckpt_path=resume and self.checkpoint(resume))
        return plain(model, trainer.optimizers[0])

    def checkpoint(self, step):
        return self.folder / f"step={step}.ckpt"


class Paddle(HuggingFace):
    module = "samerun.integrations.paddle"

    def fit(self, data, guard=None, *, accumulate=1, amp=False, save=False, resume=None):
        import paddle

        class Saver(paddle.callbacks.Callback):
            def on_train_batch_end(saver, step, logs):
                saver.model.save(str(self.checkpoint(step + 1)))

        paddle.seed(0)
        with paddle.utils.unique_name.guard():  # the optimizer's state is saved under generated names
            nn = paddle.nn
            model = paddle.Model(nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1D(6), nn.Linear(6, 1)))
            optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
            model.prepare(optimizer, nn.MSELoss(), amp_configs="O1" if amp else None)
            if amp:
                model._scaler = paddle_scaler()
            if resume:
                model.load(str(self.checkpoint(resume)))
                guard = guard and self.resumed(guard, resume)
            loader = [[paddle.to_tensor(part) for part in batch] for batch in data[resume:]]
            callbacks = [guard] * bool(guard) + [Saver()] * save
            model.fit(loader, verbose=0, accumulate_grad_batches=accumulate, callbacks=callbacks)
        assert "minimize" not in vars(optimizer) and isinstance(model._loss, nn.MSELoss)
        return [tensor.tolist() for tensor in (*model.network.state_dict().values(), *optimizer.state_dict().values())]

    def resumed(self, guard, step):
        resumed = self.guard(resume=self.checkpoint(step))
        resumed.events = guard.events
        return resumed

    def checkpoint(self, step):
        return self.folder / str(step)


def paddle_scaler():
    """Paddle switches its scaler off on a CPU, though the kernels are there. In float32 it takes more to overflow."""
    from unittest import mock

    import paddle

    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        made = paddle.amp.GradScaler(init_loss_scaling=2.0**127, decr_ratio=2**-5)
    made._scale = made._scale.reshape([])  # Paddle prints it with float(), which numpy 2.4 refuses for shape [1]
    return made
