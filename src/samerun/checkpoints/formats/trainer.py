"""The checkpoint of `samerun train`, as one document like any other."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from samerun.checkpoints import own
from samerun.checkpoints.formats import safe_tensors
from samerun.checkpoints.stored import Document

FORMAT = "samerun checkpoint"
ENDINGS = ()
_SETTINGS = {
    "adam": {"betas": "betas", "eps": "eps"},
    "sgd": {"momentum": "momentum"},
    "rmsprop": {"rho": "alpha", "eps": "eps", "momentum": "momentum"},
}


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return (path / own.MANIFEST_FILE).is_file()
    return path.name == own.MANIFEST_FILE


def read(path: Path) -> Document:
    folder = path if path.is_dir() else path.parent
    manifest, names = own.verify(folder)
    documents = {name: safe_tensors.read(folder / name) for name in names}
    files, ordered = {name: each.tree for name, each in documents.items()}, documents[own.WEIGHTS_FILE].ordered
    names_in_torch = {
        "lr": "lr",
        "weight_decay": "weight_decay",
        **_SETTINGS.get(manifest.optimizer, _SETTINGS["adam"]),
    }
    settings = {theirs: manifest.settings.get(f"optimizer.{ours}") for ours, theirs in names_in_torch.items()}
    settings = {key: value for key, value in settings.items() if value is not None}
    tree: dict[str, Any] = {
        "model": files.pop(own.WEIGHTS_FILE),
        "optimizer": {**files.pop(own.OPTIMIZER_FILE, {}), "settings": {**settings, "name": manifest.optimizer}},
        **{Path(name).stem: tensors for name, tensors in files.items()},
        "global_step": manifest.step,
    }
    parts = tuple(folder / name for name in (own.MANIFEST_FILE, *names))
    return Document(FORMAT, manifest.framework, tree, manifest.framework, ordered, parts=parts)
