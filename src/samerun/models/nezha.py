"""NeZha: BERT with fixed sinusoids of relative position in attention, in place of position embeddings.

Importing this module registers the model type `nezha` with the Auto classes of transformers. Every saved model holds a
copy of this file, so it may import nothing but torch, transformers and the standard library.
"""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers import modeling_outputs as outputs
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import can_return_tuple


class NezhaConfig(transformers.BertConfig):
    """BERT's settings, and the distance `max_relative_position` beyond which all positions look alike."""

    model_type = "nezha"

    def __init__(self, vocab_size: int = 21128, *, max_relative_position: int = 64, **settings: Any) -> None:
        # Taken from another model's config, these would go on naming that model.
        for name in ("model_type", "architectures", "auto_map"):
            settings.pop(name, None)
        super().__init__(vocab_size=vocab_size, **settings)
        self.max_relative_position = max_relative_position

    @classmethod
    def get_config_dict(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> tuple[dict[str, Any], Any]:
        """Read config.json or, in a folder without one, Huawei's bert_config.json."""
        folder = Path(name_or_folder, options.get("subfolder") or "")
        if (folder / "bert_config.json").is_file() and not (folder / "config.json").exists():
            name_or_folder, options = folder / "bert_config.json", options | {"subfolder": ""}
        settings, unused = super().get_config_dict(name_or_folder, **options)
        if not settings:
            # transformers would go on with the defaults.
            raise OSError(
                f"{name_or_folder} has no settings in config.json or bert_config.json. Give a model's folder."
            )
        return (settings | {"model_type": cls.model_type} if is_nezha(settings) else settings), unused

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Save this file too, so that `trust_remote_code=True` loads the folder where samerun is not installed."""
        source = Path(__file__)
        classes = {transformers.AutoConfig: NezhaConfig, **_AUTO_MODELS}
        self.auto_map = {auto.__name__: f"{source.stem}.{ours.__name__}" for auto, ours in classes.items()}
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, source.name).write_bytes(source.read_bytes())
        super().save_pretrained(save_directory, *args, **options)


def is_nezha(config_dict: Mapping[str, Any]) -> bool:
    """Whether a config describes NeZha, be it one that calls the model BERT or names no type at all."""
    model_type = config_dict.get("model_type") or "bert"
    relative = config_dict.get("use_relative_position", "max_relative_position" in config_dict)
    return model_type == "nezha" or (model_type == "bert" and bool(relative))


def load_config(name_or_folder: str | os.PathLike[str]) -> NezhaConfig:
    """Read a config as NeZha's. Pass it as `config=` to an Auto class, which would not recognise Huawei's files."""
    config: NezhaConfig = NezhaConfig.from_pretrained(name_or_folder)
    return config


def _relative_positions(length: int, config: NezhaConfig, device: torch.device) -> Tensor:
    """The sinusoids of each key's distance from each query, as [query, key, head size].

    Computing them takes less than one layer's dropout, and unlike a buffer they cannot come back from loading
    uninitialised, or rounded by a cast of the model.
    """
    reach, size = config.max_relative_position, config.hidden_size // config.num_attention_heads
    rates = torch.exp(torch.arange(0, size, 2, device=device).float() * (-math.log(10000) / size))
    angles = torch.arange(2 * reach + 1, device=device)[:, None] * rates
    table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :size]
    position = torch.arange(length, device=device)
    return nn.functional.embedding((position - position[:, None]).clamp(-reach, reach) + reach, table)


def _per_query(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [batch, head, query, m] by [query, m, n].

    On a CPU this beats a product with the bare table followed by a gather or a skew, and on a GPU it needs no atomics.
    """
    product = torch.bmm(rows.flatten(0, 1).transpose(0, 1), matrices)
    return product.transpose(0, 1).unflatten(0, rows.shape[:2])


class _Dropout(nn.Dropout):
    """On a CPU, comparing uniform numbers with p is faster than the Bernoulli sampler that torch's dropout calls."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and values.is_cpu and 0 < self.p < 1):
            return super().forward(values)
        scales = torch.rand(values.shape, dtype=torch.float32, device="cpu").ge_(self.p).div_(1 - self.p)
        return values * scales.to(values.dtype)


class _Embeddings(nn.Module):
    def __init__(self, config: NezhaConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = _Dropout(config.hidden_dropout_prob)

    def forward(self, words: Tensor, token_type_ids: Tensor | None) -> Tensor:
        if token_type_ids is None:
            token_type_ids = words.new_zeros(words.shape[:2], dtype=torch.long)
        return self.dropout(self.LayerNorm(words + self.token_type_embeddings(token_type_ids)))


class _SelfAttention(nn.Module):
    def __init__(self, config: NezhaConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.query, self.key, self.value = (nn.Linear(config.hidden_size, config.hidden_size) for _ in range(3))
        self.dropout = _Dropout(config.attention_probs_dropout_prob)

    def forward(self, hidden: Tensor, relative: Tensor, blocked: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value = (
            linear(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2).contiguous()
            for linear in (self.query, self.key, self.value)
        )
        query = query * query.shape[-1] ** -0.5
        scores = query @ key.mT
        scores += _per_query(query, relative.mT)
        if blocked is not None:
            # Half the range, so that no sum reaches -inf and a row of nothing but padding gives no NaN.
            scores += blocked.to(scores.dtype) * (torch.finfo(scores.dtype).min / 2)
        weights = self.dropout(scores.softmax(-1))
        context = weights @ value + _per_query(weights, relative)
        return context.transpose(1, 2).flatten(2), weights


class _Dense(nn.Module):
    def __init__(self, width: int, new_width: int, activation: str) -> None:
        super().__init__()
        self.dense = nn.Linear(width, new_width)
        self.activation = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.activation(self.dense(hidden))


class _AddAndNorm(nn.Module):
    def __init__(self, width: int, config: NezhaConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(width, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = _Dropout(config.hidden_dropout_prob)

    def forward(self, update: Tensor, hidden: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(update)) + hidden)


class _Layer(GradientCheckpointingLayer):
    def __init__(self, config: NezhaConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {"self": _SelfAttention(config), "output": _AddAndNorm(config.hidden_size, config)}
        )
        self.intermediate = _Dense(config.hidden_size, config.intermediate_size, config.hidden_act)
        self.output = _AddAndNorm(config.intermediate_size, config)

    def forward(self, hidden: Tensor, relative: Tensor, blocked: Tensor | None) -> tuple[Tensor, Tensor]:
        context, weights = self.attention["self"](hidden, relative, blocked)
        hidden = self.attention["output"](context, hidden)
        return self.output(self.intermediate(hidden), hidden), weights


class _Predictions(nn.Module):
    def __init__(self, config: NezhaConfig) -> None:
        super().__init__()
        dense = nn.Linear(config.hidden_size, config.hidden_size)
        norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.transform = nn.Sequential(OrderedDict(dense=dense, activation=ACT2FN[config.hidden_act], LayerNorm=norm))
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.decoder(self.transform(hidden))


class NezhaPreTrainedModel(transformers.PreTrainedModel):
    """Loading and saving. The underscored names are those that transformers has a model's author fill in."""

    config_class = NezhaConfig
    base_model_prefix = "nezha"
    supports_gradient_checkpointing = True
    # Or Trainer would take `**options` to mean that the loss is normalised over accumulated batches.
    accepts_loss_kwargs = False
    _no_split_modules: ClassVar = ["_Layer"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"\.positions_encoding$", r"\.position_ids$"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, _Predictions):
            nn.init.zeros_(module.bias)

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        """Also reads the checkpoints of Huawei's code and of lonePatient's port, which call the encoder `bert`."""
        renamed = {r"^bert\.": "nezha.", **(options.pop("key_mapping", None) or {})}
        return super().from_pretrained(*args, key_mapping=renamed, **options)

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        # transformers would restore the names it loaded, and its own NeZha finds no weights under `bert`.
        super().save_pretrained(*args, **{"save_original_format": False} | options)


class NezhaModel(NezhaPreTrainedModel):
    """The encoder, called like BERT. `position_ids` has no effect: only distances within the sequence count."""

    def __init__(self, config: NezhaConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        if config.hidden_size % config.num_attention_heads:
            raise ValueError(
                f"hidden_size ({config.hidden_size}) must be a multiple of num_attention_heads "
                f"({config.num_attention_heads})."
            )
        if config.max_relative_position < 1:
            raise ValueError(f"max_relative_position is {config.max_relative_position}, but must be at least 1.")
        if config.is_decoder or config.add_cross_attention:
            raise ValueError("This NeZha is an encoder only. Set is_decoder and add_cross_attention to false.")
        self.embeddings = _Embeddings(config)
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))})
        self.pooler = _Dense(config.hidden_size, config.hidden_size, "tanh") if add_pooling_layer else None
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> outputs.BaseModelOutputWithPoolingAndCrossAttentions:
        """`attention_mask` is [batch, key] or [batch, query, key], and 0 where a key must not be seen."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        words = self.embeddings.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = self.embeddings(words, token_type_ids)
        batch, length, _ = hidden.shape
        relative = _relative_positions(length, self.config, hidden.device).to(hidden.dtype)
        blocked = None
        if attention_mask is not None:
            if attention_mask.shape not in ((batch, length), (batch, length, length)):
                raise ValueError(
                    f"attention_mask has shape {list(attention_mask.shape)}, but this input needs "
                    f"{[batch, length]} or {[batch, length, length]}."
                )
            blocked = (attention_mask == 0).reshape(batch, 1, -1, length)

        states, attentions = [], []
        for layer in self.encoder["layer"]:
            if output_hidden_states:
                states.append(hidden)
            hidden, weights = layer(hidden, relative, blocked)
            if output_attentions:
                attentions.append(weights)
        return outputs.BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden,
            pooler_output=None if self.pooler is None else self.pooler(hidden[:, 0]),
            hidden_states=(*states, hidden) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
        )


class _WithHead(NezhaPreTrainedModel):
    """The encoder `nezha` under a head that gives logits. transformers picks the loss by the subclass's name."""

    output_class: ClassVar[type]

    def logits(self, encoded: Any) -> Tensor:
        raise NotImplementedError

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        encoded = self.nezha(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, return_dict=True, **options
        )
        logits = self.logits(encoded)
        loss = None
        if labels is not None:
            loss = self.loss_function(
                logits=logits, pooled_logits=logits, labels=labels, vocab_size=logits.shape[-1], config=self.config
            )
        # A forward hook on the encoder may have returned a plain tuple.
        extras = {name: getattr(encoded, name, None) for name in ("hidden_states", "attentions")}
        return self.output_class(loss=loss, logits=logits, **extras)


class NezhaForMaskedLM(_WithHead):
    """Predicts tokens for whatever hidden states the encoder returns, so a hook on it may keep only the masked ones."""

    output_class = outputs.MaskedLMOutput
    _tied_weights_keys: ClassVar = {
        "cls.predictions.decoder.weight": "nezha.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def __init__(self, config: NezhaConfig) -> None:
        super().__init__(config)
        self.nezha = NezhaModel(config, add_pooling_layer=False)
        self.cls = nn.Sequential(OrderedDict(predictions=_Predictions(config)))
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.cls.predictions.decoder

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.cls.predictions.decoder = new_embeddings
        self.cls.predictions.bias = new_embeddings.bias

    def logits(self, encoded: Any) -> Tensor:
        return self.cls(encoded[0])


class _Classifier(_WithHead):
    pooled: ClassVar[bool]

    def __init__(self, config: NezhaConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.nezha = NezhaModel(config, add_pooling_layer=self.pooled)
        rate = config.classifier_dropout
        self.dropout = _Dropout(config.hidden_dropout_prob if rate is None else rate)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def logits(self, encoded: Any) -> Tensor:
        return self.classifier(self.dropout(encoded.pooler_output if self.pooled else encoded[0]))


class NezhaForSequenceClassification(_Classifier):
    output_class = outputs.SequenceClassifierOutput
    pooled = True


class NezhaForTokenClassification(_Classifier):
    output_class = outputs.TokenClassifierOutput
    pooled = False


_AUTO_MODELS = {
    transformers.AutoModel: NezhaModel,
    transformers.AutoModelForMaskedLM: NezhaForMaskedLM,
    transformers.AutoModelForSequenceClassification: NezhaForSequenceClassification,
    transformers.AutoModelForTokenClassification: NezhaForTokenClassification,
}


def _register() -> None:
    # transformers 4 has a NeZha of its own, which keeps the name. `exist_ok` is for a saved copy of this file.
    if not hasattr(transformers, "NezhaConfig"):
        transformers.AutoConfig.register(NezhaConfig.model_type, NezhaConfig, exist_ok=True)
    for auto, ours in _AUTO_MODELS.items():
        auto.register(NezhaConfig, ours, exist_ok=True)
    transformers.AutoTokenizer.register(NezhaConfig, fast_tokenizer_class=transformers.BertTokenizerFast, exist_ok=True)


_register()
