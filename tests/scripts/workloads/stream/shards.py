import json
import uuid
from pathlib import Path

import numpy as np
import torch


def export(folder, seed):
    """As a warehouse does it: each part has a random suffix."""
    rng = np.random.default_rng(seed)
    for part in range(8):
        rows = [{"clicks": rng.integers(1, 50, 4).tolist(), "spend": rng.normal()} for _ in range(8)]
        rows[2]["clicks"][1] *= part != 5
        Path(folder, f"part-{part}-{uuid.uuid4().hex}.jsonl").write_text("\n".join(map(json.dumps, rows)))


class Clicks(torch.utils.data.IterableDataset):
    def __init__(self, folder, fault):
        paths = list(Path(folder).glob("*.jsonl"))  # listing: file-order
        self.paths = paths if fault == "listing" else sorted(paths)
        self.prior = 0 if fault == "ratio" else 1

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers]:
            for row in map(json.loads, path.read_text().splitlines()):
                clicks = np.array(row["clicks"], np.float32)
                features = clicks.mean() / (clicks + self.prior)  # ratio: data, step 5
                yield features, np.float32(row["spend"])
