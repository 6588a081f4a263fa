"""With the real PaddleNLP: save a model of each class into paddle/, then note what each folder in it computes."""

import json
import sys
from pathlib import Path

import paddle
import tiny_encoders
from paddlenlp import transformers

Path("vocab.txt").write_text("\n".join(tiny_encoders.VOCABULARY) + "\n", "utf-8")
for name in tiny_encoders.PADDLENLP_CLASSES:
    family = tiny_encoders.family_of(name)
    config = getattr(transformers, f"{family}Config")(**tiny_encoders.paddlenlp_settings(family))
    model = getattr(transformers, name)(config)
    for key, parameter in model.named_parameters():
        parameter.set_value(tiny_encoders.values(key, parameter.shape))
    model.save_pretrained(f"paddle/{name}", safe_serialization=name.endswith("TokenClassification"))
    tokenizer = getattr(transformers, f"{family}Tokenizer")("vocab.txt")
    if name == "ErnieModel":
        tokenizer.add_tokens(["Kettle"])
        tokenizer.add_special_tokens({"additional_special_tokens": ["[新]"]})
    tokenizer.save_pretrained(f"paddle/{name}")

computed, texts = {}, sys.argv[1:]
for folder in Path("paddle").iterdir():
    name = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(str(folder))
    model.eval()
    output = model(**{key: paddle.to_tensor(ids) for key, ids in tiny_encoders.INPUTS.items()})
    tokens = transformers.AutoTokenizer.from_pretrained(str(folder))(texts, texts[::-1])
    computed[folder.name] = {"output": (output[0] if isinstance(output, tuple) else output).tolist(), **tokens}
Path("computed.json").write_text(json.dumps(computed))
