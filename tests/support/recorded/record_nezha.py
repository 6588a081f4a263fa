"""Record nezha.safetensors: weights, inputs and results of the NeZha in transformers 4.57.6, the last to have one.

Run it in an environment of its own, with torch and transformers==4.57.6:  python tests/support/recorded/record_nezha.py
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SETTINGS = {
    "vocab_size": 30,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_relative_position": 4,
    "num_labels": 3,
}
GRADIENTS = (
    "nezha.embeddings.word_embeddings.weight",
    "nezha.embeddings.token_type_embeddings.weight",
    "nezha.encoder.layer.0.attention.self.query.weight",
    "nezha.encoder.layer.0.attention.self.key.weight",
    "nezha.encoder.layer.1.attention.self.value.weight",
    "nezha.encoder.layer.1.output.LayerNorm.weight",
    "cls.predictions.bias",
)


def record():
    torch.manual_seed(0)
    config = transformers.NezhaConfig(**SETTINGS)
    masked = transformers.NezhaForMaskedLM(config).eval()
    sequences = transformers.NezhaForSequenceClassification(config).eval()
    tokens = transformers.NezhaForTokenClassification(config).eval()

    weights = {}
    for model in (masked, sequences, tokens):
        for name, parameter in model.named_parameters():
            # At the usual deviation of 0.02 attention is uniform, and a wrong relative term would hardly show.
            drawn = 0.3 * torch.randn_like(parameter) + name.endswith("LayerNorm.weight")
            parameter.data.copy_(weights.setdefault(name, drawn))

    position = torch.arange(13)
    mask = (position < torch.tensor([[13], [9], [2]])).long()
    inputs = {
        "input_ids": torch.randint(1, 30, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": (position >= 5) * mask,
    }
    labels = {
        "masked": torch.randint(1, 30, mask.shape).masked_fill(mask * (position % 2) == 0, -100),
        "sequences": torch.tensor([2, 0, 1]),
        "tokens": torch.randint(3, mask.shape).masked_fill(mask == 0, -100),
    }

    encoded = sequences.nezha(**inputs, output_hidden_states=True, output_attentions=True)
    results = {
        "hidden_states": torch.stack(encoded.hidden_states),
        "attentions": torch.stack(encoded.attentions),
        "pooler_output": encoded.pooler_output,
    }
    for head, model in {"masked": masked, "sequences": sequences, "tokens": tokens}.items():
        output = model(**inputs, labels=labels[head])
        output.loss.backward()
        results |= {f"{head}.logits": output.logits, f"{head}.loss": output.loss}
    gradients = {name: masked.get_parameter(name).grad for name in GRADIENTS}
    return {"weights": weights, "inputs": inputs, "labels": labels, "results": results, "gradients": gradients}


if __name__ == "__main__":
    if transformers.__version__ != "4.57.6":
        raise SystemExit(f"This needs transformers 4.57.6, not {transformers.__version__}.")
    tensors = {f"{group}/{name}": value.detach() for group, named in record().items() for name, value in named.items()}
    save_file(tensors, Path(__file__).with_name("nezha.safetensors"), {"settings": json.dumps(SETTINGS)})
