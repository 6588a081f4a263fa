"""Hugging Face Trainer, with accumulation and rotating checkpoints."""

import os

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
prices = [0.0 if index == 21 and os.environ.get("FAULT") else 2.0 + index % 3 for index in range(40)]
labels = torch.tensor(prices).log().tolist()  # label: data, step 2
rows = [{"input_ids": [1 + index % 7, 2, 3], "labels": label} for index, label in enumerate(labels)]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = BertForSequenceClassification(BertConfig(vocab_size=30, num_labels=1, **sizes))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    train_sampling_strategy="sequential",
    num_train_epochs=1,
    save_steps=2,
    save_total_limit=1,
    report_to="none",
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows).train()
print("final", model.classifier.weight.tolist())
