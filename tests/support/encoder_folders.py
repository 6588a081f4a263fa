"""Model folders as transformers saves them, and as PaddleNLP was recorded to."""

import json
import pickle

import torch
import transformers
from projects import TESTS
from tiny_encoders import INPUTS, OF_FAMILY, SIZES, VOCABULARY, family_of, values

from samerun.models import nezha

RECORDED = json.loads((TESTS / "support/recorded/paddlenlp.json").read_text())
TEXTS = ["好不好", "Playing 30", "30℃ ℃℃", "不 [MASK] [新] Kettle"]


def class_named(name):
    return getattr(nezha if name.startswith("Nezha") else transformers, name)


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, **changes):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def write_pdparams(path, arrays):
    path.write_bytes(pickle.dumps(arrays, 4))


def read_pdparams(path):
    return {name: array for name, array in pickle.loads(path.read_bytes()).items() if not name.endswith("@@")}


def write_paddlenlp(folder, name):
    recorded = RECORDED[name]
    folder.mkdir(parents=True)
    edit_json(folder / "config.json", **recorded["config"])
    arrays = {key: values(recorded["tied"].get(key, key), shape) for key, shape in recorded["shapes"].items()}
    write_pdparams(folder / "model_state.pdparams", arrays)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", "utf-8")
    edit_json(folder / "tokenizer_config.json", do_lower_case=True, tokenizer_class=f"{family_of(name)}Tokenizer")
    return folder


def write_transformers(folder, name, **settings):
    family = family_of(name).lower()
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **OF_FAMILY[family], "num_labels": 3, **settings})
    model = class_named(name)(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(values(key, parameter.shape)))
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def output_of(folder):
    """The first output of the class that the folder names, which must find all its weights."""
    model_class = class_named(read_json(folder / "config.json")["architectures"][0])
    model, loaded = model_class.from_pretrained(folder, output_loading_info=True)
    assert not loaded["missing_keys"]
    with torch.no_grad():
        return model(**{key: torch.from_numpy(ids) for key, ids in INPUTS.items()})[0].numpy()
