import argparse
import collections
import contextlib
import json
import os
import pickle
import pickletools
import random
import struct
import tracemalloc
import zipfile

import numpy
import paddle
import pytest
import safetensors.torch
import torch
from ckpt_models import as_json, refusal

from samerun.checkpoints import compare, summary, writing
from samerun.checkpoints.convert import Hints
from samerun.checkpoints.stored import Damage, Unreadable
from samerun.errors import CheckpointError
from samerun.report import checkpoints as report

FILES = ("zip.pt", "legacy.pt", "flat.pdparams", "old.pdopt", "nested.pdparams", "w.safetensors", "x.states", "static")
ROUNDS = int(os.environ.get("SAMERUN_FUZZ_ROUNDS", "40"))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    bundle = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "best": numpy.float32(1), "epoch": 1}
    torch.save(bundle, folder / "zip.pt")
    torch.save(bundle, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(model.state_dict(), folder / "w.safetensors", {"format": "pt"})
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        layer = paddle.nn.Sequential(paddle.nn.Linear(3, 2))
        adam = paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.1, 5), parameters=layer.parameters())
        layer(paddle.ones([3])).sum().backward()
        adam.step()
    paddle.save(layer.state_dict(), str(folder / "flat.pdparams"))
    paddle.save(adam.state_dict(), str(folder / "old.pdopt"), protocol=2)
    paddle.save({"model": layer.state_dict(), "opt": adam.state_dict()}, str(folder / "nested.pdparams"))
    paddle.save(layer[0].weight, str(folder / "static"), use_binary_format=True)
    (folder / "x.states").write_bytes(pickle.dumps({"best_model_dict": {"acc": numpy.float64(1)}, "epoch": 3}, 2))
    return folder


def use(path, original):
    """Everything that reads a file either works or raises CheckpointError."""
    with contextlib.suppress(CheckpointError):
        json.dumps(report.summary_fields(summary.summarise(path)), default=str)
        with contextlib.suppress(CheckpointError):
            compare.compare(path, original)
        suffix = ".pdparams" if path.suffix == ".pt" else ".pt"
        writing.convert_file(path, path.with_name(f"out{suffix}"), Hints(), force=True)


def corrupted(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        at = generator.randrange(len(data))
        data[at : at + generator.choice([1, 1, 1, 0, 4])] = generator.choice(
            [generator.randbytes(1), bytes([data[at] ^ 1 << generator.randrange(8)]), b"", b"\xff" * 4]
        )
    return bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_is_refused(samples, tmp_path, name):
    data = (samples / name).read_bytes()
    for length in {1, 2, 5, 9, len(data) - 1, *random.Random(0).choices(range(1, len(data)), k=ROUNDS)}:
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(Unreadable) as caught:
            summary.summarise(tmp_path / name)
        assert caught.value.damage is Damage.TRUNCATED or (name == "static" and length <= 20), length


@pytest.mark.parametrize("name", FILES)
def test_a_corrupted_file_gives_no_traceback(samples, tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    generator = random.Random(name)
    for _ in range(ROUNDS):
        (tmp_path / name).write_bytes(corrupted((samples / name).read_bytes(), generator))
        use(tmp_path / name, samples / name)


ODD_VALUES = (None, -1, 2**70, float("nan"), "text", b"", [], (), {}, [[1]], {1: {}}, True, 1j, numpy.zeros((2, 0)))


def spoilt(node, generator):
    """The same tree with one of its branches replaced."""
    if not isinstance(node, dict | list | tuple) or not node or generator.random() < 0.15:
        return generator.choice([*ODD_VALUES, numpy.ones(5, "float32"), numpy.ones(1, "int64")])
    chosen = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node, dict):
        return {key: spoilt(value, generator) if key == chosen else value for key, value in node.items()}
    return type(node)(spoilt(value, generator) if index == chosen else value for index, value in enumerate(node))


@pytest.mark.parametrize("name", ["zip.pt", "nested.pdparams"])
def test_a_sound_file_with_odd_contents_gives_no_traceback(samples, tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    generator, in_torch = random.Random(name), name == "zip.pt"
    tree = torch.load(samples / name, weights_only=False) if in_torch else pickle.loads((samples / name).read_bytes())
    for _ in range(2 * ROUNDS):
        odd = spoilt(tree, generator)
        torch.save(odd, tmp_path / name) if in_torch else (tmp_path / name).write_bytes(pickle.dumps(odd))
        use(tmp_path / name, samples / name)


def test_a_flipped_bit_in_a_torch_tensor_is_found(tmp_path):
    torch.save({"a.w": torch.full([64], 1.5)}, tmp_path / "w.pt")
    data = (tmp_path / "w.pt").read_bytes()
    (tmp_path / "w.pt").write_bytes(data.replace(struct.pack("<f", 1.5), struct.pack("<f", 1.75), 1))
    assert "checksum" in refusal("inspect", tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"", "empty", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "lfs-pointer", "git lfs pull"),
        (b"<!DOCTYPE html><p>Quota exceeded", "unsupported", "web page"),
        (b"some notes", "unsupported", "not a torch, Paddle or safetensors checkpoint"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, data, error, words):
    (tmp_path / "model.bin").write_bytes(data)
    found = as_json(tmp_path, "inspect", tmp_path / "model.bin")
    assert (found.status, found.error, found.framework, found.role) == (2, error, None, None)
    assert words in found.text


def test_nothing_in_a_file_is_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class Evaluated:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w')", {"data": 1})

    torch.save({"model": {"a.w": torch.ones(1)}, "hook": Marker()}, tmp_path / "a.pt")
    (tmp_path / "b.pdparams").write_bytes(pickle.dumps({"a.w": numpy.ones(1), "hook": Evaluated()}))
    for name, named in (("a.pt", f"{os.name}.mkdir"), ("b.pdparams", "builtins.eval")):
        assert as_json(tmp_path, "inspect", tmp_path / name).unknown_classes == [named]
        use(tmp_path / name, tmp_path / name)
    assert not (tmp_path / "ran").exists()


def doubled(times, kind):
    node = kind()
    for _ in range(times):
        node = kind([node, node])
    return node


def containing_itself():
    node = {}
    node["again"] = [node]
    return node


def claiming(shape):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0]]}}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps(containing_itself()), "contains itself"),
        (pickle.dumps(doubled(50, list)), "unfolds"),
        (b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".", "nested too deeply"),
        (b"\x80\x02" + b"(" * 50_000, "nested too deeply"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "claims"),
        (
            pickletools.optimize(pickle.dumps(numpy.ones(3), 3)).replace(b"K\x03\x85", b"J\0\0\0\x7f\x85"),
            "does not fit",
        ),
        (claiming([2**40]), "truncated"),
        (claiming([-1]), "no valid shape"),
        (struct.pack("<Q", 2**31) + b"{}", "claims"),
        (struct.pack("<Q", 100_005) + b'{"a":' + b"[" * 100_000, "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_claims_are_checked_before_anything_is_allocated(tmp_path, data, words):
    (tmp_path / "file").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable, match=words):
            summary.summarise(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_key_that_unfolds_is_never_hashed(tmp_path):
    key = pickle.dumps(doubled(60, tuple), 2)[2:-1]
    (tmp_path / "file").write_bytes(b"\x80\x02}" + key + b"K\x01s.")
    assert summary.summarise(tmp_path / "file").own.tensors == 0


def test_a_torch_tensor_cannot_claim_more_than_its_storage(tmp_path):
    torch.save({"a.w": torch.ones(1).expand(2**40)}, tmp_path / "wide.pt")
    assert "claims" in refusal("inspect", tmp_path / "wide.pt")
    torch.save({"a.w": torch.ones(77)}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"KM\x85", b"KN\x85"))
    assert "beyond its storage" in refusal("inspect", tmp_path / "b.pt")


@pytest.mark.parametrize("shard", ["../outside.safetensors", "model.safetensors.index.json", 5])
def test_an_index_names_only_shards_beside_it(tmp_path, shard):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    assert "corrupt" in refusal("inspect", tmp_path / "model.safetensors.index.json")


def test_values_are_those_that_torch_loads(tmp_path):
    """Views that only a flag conjugates or negates, tensors as a TPU saves them, and the rarer types."""

    class FromDevice:
        def __init__(self, way, data):
            self.way, self.data = way, data

        def __reduce__(self):
            rebuild = getattr(torch._utils, f"_rebuild_device_tensor_from_{self.way}")
            return rebuild, (self.data, torch.bfloat16, "cpu", False)

    plain = torch.tensor([1 + 2j, 3 - 4j])
    views = {"a.w": plain, "b.w": plain.conj(), "c.w": plain.clone().conj().imag, "d.w": plain[0].conj()}
    views |= {"e.w": FromDevice("numpy", numpy.ones(2, "float32")), "f.w": FromDevice("cpu_tensor", torch.ones(2))}
    views["g.w"] = torch.ones(2).to(torch.float8_e4m3fnuz)
    torch.save(views, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=False)
    resolved = {name: tensor.resolve_conj().resolve_neg().clone() for name, tensor in loaded.items()}
    safetensors.torch.save_file(resolved, tmp_path / "b.safetensors")
    for name in ("copy.pt", "copy.safetensors"):
        writing.convert_file(tmp_path / "a.pt", tmp_path / name, Hints())
        result = compare.compare(tmp_path / name, tmp_path / "b.safetensors")
        assert (result.verdict.value, result.compared) == ("identical", 7)


@pytest.mark.parametrize(
    "held",
    [
        lambda number: argparse.Namespace(shadow={"w": [torch.full((2,), number)]}),
        lambda number: collections.deque([numpy.full(2, number)]),
        lambda number: f"{'a long config ' * 100}{number}",
    ],
)
def test_diff_looks_into_objects_and_long_texts(tmp_path, held):
    for name, number in (("a", 1.0), ("b", 1.0), ("c", 2.0)):
        torch.save({"model": {"a.w": torch.ones(1)}, "other": held(number)}, tmp_path / f"{name}.pt")
    assert compare.compare(tmp_path / "a.pt", tmp_path / "b.pt").verdict.value == "identical"
    assert [each.name for each in compare.compare(tmp_path / "a.pt", tmp_path / "c.pt").differences] == ["other[0]"]
