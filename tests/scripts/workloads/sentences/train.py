"""sentence-transformers' trainer, with a cached loss that runs backward passes of its own."""

import random

import encoder
import options
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import PrinterCallback

args = options.parser("shuffle", "epsilon").parse_args()
torch.manual_seed(args.seed)
if args.fault != "shuffle":
    random.seed(args.seed)
pairs = [(thing, act) for thing in encoder.THINGS for act in encoder.ACTS]
random.shuffle(pairs)  # shuffle: unseeded-rng
rows = [{"anchor": f"the {thing} {act}", "positive": f"a {thing} {act} now"} for thing, act in pairs]

model = encoder.build(args.device)
settings = SentenceTransformerTrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=8,
    learning_rate=1e-3,
    adam_epsilon=0.0 if args.fault == "epsilon" else 1e-8,
    use_cpu=args.device == "cpu",
    disable_tqdm=True,
    report_to="none",
    seed=args.seed,
)
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
trainer = SentenceTransformerTrainer(model, settings, Dataset.from_list(rows), loss=loss)
trainer.remove_callback(PrinterCallback)
trainer.train()  # epsilon: update, step 0
options.show(model.parameters())
