"""How finely a step of short texts is worth dividing on a CPU."""

from __future__ import annotations

import math
from typing import Any

import torch

from samerun.training.settings import TrainSettings

_FEWEST_TOKENS = 256
_TOKENS_PER_IDLE_WEIGHT = 80
"""So many tokens take several times as long to pass through a weight as its gradient takes to be added up."""


def for_texts(train: TrainSettings, config: Any, tokens_per_sample: float) -> TrainSettings:
    """Each micro-batch pays for a gradient of every weight, so it should hold enough tokens to outweigh that.

    Nine in ten weights of a tiny model are its embeddings, which cost next to nothing else.
    Like the trainer's own default, this depends on nothing but the config, the data and the kind of device.
    """
    if train.micro_batch is not None or (train.device != "cpu" and torch.cuda.is_available()):
        return train
    in_layers = 12 * config.hidden_size**2 * max(config.num_hidden_layers, 1)
    idle_per_working = config.vocab_size * config.hidden_size / in_layers
    fewest = max(_FEWEST_TOKENS, _TOKENS_PER_IDLE_WEIGHT * idle_per_working)
    worth = train.batch_size * tokens_per_sample / fewest
    # Nearly every machine has a second core, so the first cut pays sooner than the others.
    parts = 2 ** max(int(math.log2(worth)), 1) if worth >= 1 else 1
    size = max(train.micro_batch_on("cpu"), math.ceil(train.batch_size / parts))
    return train.model_copy(update={"micro_batch": size})
