"""Hugging Face Trainer, saved within an epoch. Its collator masks at random if FAULTS says so."""

import os
import sys

import numpy as np
import transformers
from tokenizers import Tokenizer, models

transformers.set_seed(0)
words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *"abcdefghijklmnopq"])}
specials = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(words, "[UNK]")), **specials
)
rows = [{"input_ids": row, "labels": row} for row in np.random.randint(3, 20, (24, 10)).tolist()]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(words), **sizes))
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=2, save_steps=4, save_total_limit=1, use_cpu=True
)
masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
collator = masking if "masking" in os.environ.get("FAULTS", "") else None
trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows)
if "--resume" in sys.argv:
    trainer.train(resume_from_checkpoint=True)
else:
    trainer.train()
