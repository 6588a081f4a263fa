"""Embedding tables whose gradients are kept as rows."""

import pytest
import torch
from trainings import saved

import samerun


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(3000, 4, padding_idx=0), torch.nn.Linear(4, 1)
        self.sometimes_whole, self.unused_rows = torch.nn.Embedding(2500, 4), torch.nn.Embedding(2048, 4, padding_idx=0)

    def forward(self, ids):
        vectors = self.words(ids * 97) + self.sometimes_whole(ids) + self.unused_rows(ids * 0)
        return self.head(vectors + self.sometimes_whole.weight.mean(0) if ids[0, 0] < 4 else vectors)


def trainer(*, sparse, seen=None):
    def loss(model, ids):
        if seen is not None:
            seen.add(model.words.sparse)
        return (model(ids) - 1).square().mean()

    rows = list(torch.randint(30, (50, 5), generator=torch.Generator().manual_seed(0)))
    train, optimizer = {"steps": 6, "batch_size": 20, "micro_batch": 4}, {"lr": 0.05, "clip": 0.1}
    return samerun.Trainer(Network, rows, loss, sparse_embeddings=sparse, train=train, optimizer=optimizer)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("alone"), set()
    model = trainer(sparse=True, seen=seen).fit(folder, procs=1).model
    assert (seen, model.words.sparse) == ({True}, False)
    return folder, model


def test_the_weights_are_those_of_whole_gradients(alone, tmp_path):
    torch.testing.assert_close(alone[1].state_dict(), trainer(sparse=False).fit(tmp_path, procs=1).model.state_dict())


@pytest.mark.parametrize("procs", [2, 3])
def test_the_bits_and_the_record_are_the_same_on_any_number_of_processes(alone, tmp_path, procs):
    trainer(sparse=True).fit(tmp_path, procs=procs)
    assert saved(tmp_path) == saved(alone[0])
    assert (tmp_path / "steps-main.jsonl").read_bytes() == (alone[0] / "steps-main.jsonl").read_bytes()
