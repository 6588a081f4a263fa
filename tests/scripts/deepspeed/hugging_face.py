"""transformers' Trainer with DeepSpeed on the CPU: `hugging_face.py STAGE [nan]`, under torchrun."""

import sys

import torch
from train import join
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

join()
config = {"zero_optimization": {"stage": int(sys.argv[1])}, "bf16": {"enabled": "auto"}}
config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=5,
    save_steps=3,
    report_to="none",
    deepspeed=config,
)
set_seed(0)
rows = [{"input_ids": torch.randint(1, 30, (6,)).tolist(), "labels": index % 2} for index in range(32)]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = BertForSequenceClassification(BertConfig(vocab_size=30, **sizes))
trainer = Trainer(model, arguments, train_dataset=rows)


def spoil(_module, _inputs, pooled):
    floor = 0.0 if "nan" in sys.argv and trainer.state.global_step == 2 else 1.0
    return pooled + (pooled * 0 + floor).sqrt()  # root: its gradient is infinite at 0


model.bert.pooler.register_forward_hook(spoil)
trainer.train()
assert trainer.is_deepspeed_enabled
print("result", type(trainer.model_wrapped.optimizer).__name__)
