"""Tracing and replaying a step of many kinds of op neither crashes, nor changes its bits, nor accuses a sound op."""

import pytest

from samerun.diagnose.compare import compare
from samerun.diagnose.lab.reruns import open_lab
from samerun.record.events import OpTraced
from samerun.record.plan import CheckPlan, Plan
from samerun.record.run import Ending
from samerun.report.terminal import TerminalProgress

SCRIPTS = {
    "paddle": """
        import paddle
        from paddle import nn
        from paddle.nn import functional as F
        paddle.seed(0)
        model = nn.LayerList([
            nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.LSTM(8, 8, direction="bidirect"), nn.GRU(16, 8),
            nn.Sequential(nn.Conv2D(1, 4, 3, padding=1), nn.BatchNorm2D(4), nn.GroupNorm(2, 4), nn.InstanceNorm2D(4),
                          nn.PReLU(), nn.MaxPool2D(2), nn.Upsample(scale_factor=2), nn.Conv2DTranspose(4, 1, 1)),
        ])
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
        ids = paddle.randint(0, 8, [4, 6])
        x = model[3](model[2](model[1](model[0](ids)))[0])[0]
        x = model[4](x.unsqueeze(1)).squeeze(1)
        x = paddle.concat(paddle.split(x, 2, -1)[::-1], -1) + paddle.stack(x.unbind(1), 1).cumsum(1)
        x = x + paddle.einsum("bld,bmd->blm", x, x).topk(1)[0] + x.sort(-1) + x.max(-1, keepdim=True) + x.norm()
        x[:, 0] = x[:, 1] * 2
        x = paddle.where(x > 0, x, F.gelu(x)).tanh() + paddle.take_along_axis(x, ids.unsqueeze(-1), 2)
        loss = F.cross_entropy(x, ids) + F.nll_loss(F.log_softmax(x[:, 0]), ids[:, 0]) + F.smooth_l1_loss(x, x * 0)
        loss += F.binary_cross_entropy_with_logits(x, paddle.ones_like(x)) + F.kl_div(x, F.softmax(x).detach())
        lengths = paddle.full([4], 2, "int64")
        loss += F.ctc_loss(x.transpose([1, 0, 2]), (ids[:, :2] % 7 + 1).astype("int32"), lengths * 3, lengths)
        loss.backward()
        optimizer.step()
    """,
    "torch": """
        import torch
        from torch import nn
        from torch.nn import functional as F
        torch.manual_seed(0)
        torch.set_num_threads(1)
        model = nn.ModuleList([
            nn.Embedding(9, 8, sparse=True), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.LSTM(8, 8),
            nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.RReLU(), nn.MaxPool2d(2),
                          nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 1, 1)),
        ])
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        ids = torch.randint(0, 8, (4, 6), generator=torch.Generator().manual_seed(1))
        x = model[3](model[2](model[1](model[0](ids)))[0].unsqueeze(1)).squeeze(1).clone()
        x[:, 0] = x[:, 1] * 2
        lengths = torch.full((4,), 2)
        loss = F.ctc_loss(x.log_softmax(2).transpose(0, 1), ids[:, :2] % 7 + 1, lengths * 3, lengths)
        (loss + F.cross_entropy(x.transpose(1, 2), ids) + x[x > 0].sum() + x.topk(2).values.mean()).backward()
        optimizer.step()
    """,
}


@pytest.mark.parametrize("framework", SCRIPTS)
def test_a_traced_step_is_the_same_step(project, monkeypatch, framework):
    project.script(SCRIPTS[framework])
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PATH", project.environment["PATH"])

    (records := project / "../records").mkdir()
    with TerminalProgress() as progress, open_lab(["python", "train.py"], records.resolve(), progress, None) as lab:
        plain, traced = (lab.trial("", Plan(plan)) for plan in (CheckPlan(), CheckPlan(0, trace_ops=True)))
    assert (plain.ending, traced.ending) == (Ending.FINISHED,) * 2, plain.output + traced.output
    comparison = compare(plain, traced)
    assert (comparison.steps, comparison.difference) == (1, None)
    ops = traced.events(OpTraced)
    assert {op.stage for op in ops} == {"forward", "backward", "update"}
    assert {op.module for op in ops if op.stage == "backward"} >= {"0", "1.linear1"}
    assert not [op.op for op in ops if op.distinct > 1 and not op.auxiliary]
