"""The sizes, weights and inputs of tiny encoders. This is imported beside PaddleNLP too, where transformers fails."""

import re
import zlib

import numpy

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "好", "不", "play", "##ing", "30", "℃", "##℃"]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 6,
    "max_position_embeddings": 9,
    "type_vocab_size": 2,
}
OF_FAMILY = {"bert": {}, "ernie": {"use_task_id": True}, "nezha": {"max_relative_position": 2}}
PADDLENLP_CLASSES = [
    family + head
    for family in ("Bert", "Ernie", "NeZha")
    for head in ("Model", "ForMaskedLM", "ForPretraining", "ForSequenceClassification", "ForTokenClassification")
    if family + head != "NeZhaForMaskedLM"
]
INPUTS = {
    "input_ids": numpy.array([[2, 5, 3, 7, 8, 3], [2, 6, 9, 3, 0, 0]]),
    "token_type_ids": numpy.array([[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0]]),
    "attention_mask": numpy.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]),
}


def family_of(class_name):
    return re.match("(?i)bert|ernie|nezha", class_name)[0]


def paddlenlp_settings(family):
    relative = {"use_relative_position": True} if family == "NeZha" else {}
    return {**SIZES, **OF_FAMILY[family.lower()], **relative, "num_labels": 3}


def values(name, shape):
    """Unlike fresh weights, no bias is 0 and no scale is 1, so that any two tensors that are confused show."""
    drawn = numpy.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.4, shape).astype("float32")
    return drawn + 1 if "norm" in name.lower() and name.endswith("weight") else drawn


def difference(first, second):
    """The largest difference between two outputs for INPUTS, apart from padded positions."""
    gaps = abs(numpy.asarray(first) - numpy.asarray(second))
    return (gaps[INPUTS["attention_mask"] == 1] if gaps.ndim == 3 else gaps).max()
