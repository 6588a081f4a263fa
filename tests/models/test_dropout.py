import copy

import pytest
import texts
import torch
import transformers

from samerun.models import dropout


def test_it_drops_the_right_share_keeps_the_mean_and_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return dropout.dropout(torch.ones(301, 333), 0.1), dropout.dropout(torch.ones(301, 333), 0.1)

    first, second = draw(0)
    assert ((first == 0).float().mean().item(), first.mean().item()) == pytest.approx((0.1, 1), abs=0.003)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.002)
    assert torch.equal(draw(0)[0], first)
    assert not torch.equal(draw(1)[0], first)


def test_the_attention_is_berts_and_is_not_saved(monkeypatch, tmp_path):
    plain = transformers.BertModel(transformers.BertConfig(vocab_size=9, **texts.SIZES)).eval()
    fast, rates = dropout.speed_up(copy.deepcopy(plain)).train(), []
    monkeypatch.setattr(dropout, "dropout", lambda values, p: rates.append(values.ndim) or values)
    inputs = torch.randint(9, (2, 5)), torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    torch.testing.assert_close(fast(*inputs)[0], plain(*inputs)[0])
    assert sorted(rates) == [3, 3, 3, 4]
    fast.save_pretrained(tmp_path)
    assert "samerun" not in (tmp_path / "config.json").read_text()
