"""A cache that the first run leaves, and a folder of randomly named files."""

import json
import os
import tempfile
from pathlib import Path

import tiny

state = Path("out/state.json")
offset = json.loads(state.read_text()) if state.exists() else 0  # cause: leftover-state
with tempfile.TemporaryDirectory(dir=".") as folder:
    for index in range(12):
        descriptor, _ = tempfile.mkstemp(dir=folder)
        os.write(descriptor, str(index).encode())
        os.close(descriptor)
    values = [int(path.read_text()) for path in Path(folder).iterdir()]  # cause: file-order
tiny.train([value + offset for value in values])
state.parent.mkdir(exist_ok=True)
state.write_text(json.dumps(offset + 1))
