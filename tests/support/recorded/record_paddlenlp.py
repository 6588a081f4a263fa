"""Write paddlenlp.json: what the real PaddleNLP saves for tiny models, and what those compute.

`make test-paddlenlp` installs it. Then: .venv/paddlenlp/bin/python tests/support/recorded/record_paddlenlp.py
"""

import json
import sys
import tempfile
from pathlib import Path

import paddle
import paddlenlp

sys.path.append(str(Path(__file__).parents[1]))
import tiny_encoders

lines = []
for name in tiny_encoders.PADDLENLP_CLASSES:
    family = tiny_encoders.family_of(name)
    config = getattr(paddlenlp.transformers, f"{family}Config")(**tiny_encoders.paddlenlp_settings(family))
    model = getattr(paddlenlp.transformers, name)(config)
    model.eval()
    first_names = {}
    tensors = {key: [list(t.shape), first_names.setdefault(t.name, key)] for key, t in model.state_dict().items()}
    model.set_state_dict({key: tiny_encoders.values(first, shape) for key, (shape, first) in tensors.items()})
    output = model(**{key: paddle.to_tensor(ids) for key, ids in tiny_encoders.INPUTS.items()})
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = json.loads(Path(folder, "config.json").read_text())
    entry = {
        "config": saved,
        "shapes": {key: shape for key, (shape, _) in tensors.items()},
        "tied": {key: first for key, (_, first) in tensors.items() if first != key},
        "output": (output[0] if isinstance(output, tuple) else output).numpy().astype(float).round(7).tolist(),
    }
    lines.append(f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}")
Path(__file__).with_name("paddlenlp.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
