"""Hugging Face Trainer, which rotates safetensors checkpoints."""

import os

import numpy as np
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
set_seed(0)
rows = [{"input_ids": rng.integers(1, 30, 6).tolist(), "labels": index % 2} for index in range(16)]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = BertForSequenceClassification(BertConfig(vocab_size=30, **sizes))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    save_steps=2,
    save_total_limit=1,
    report_to="none",
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows).train()
print("final", model.classifier.weight.tolist())
