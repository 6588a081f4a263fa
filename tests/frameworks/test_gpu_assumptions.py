"""What the GPU paths take for granted, as far as a CPU can show it. test_gpu.py needs the real thing."""

import shutil
from types import SimpleNamespace

import paddle
import pytest
import torch
from projects import SCRIPTS

from samerun.frameworks import links
from samerun.frameworks.backend import Group, Rule
from samerun.frameworks.paddle import generators as paddle_generators
from samerun.frameworks.paddle import pins as paddle_pins
from samerun.frameworks.paddle import runtime as paddle_runtime
from samerun.frameworks.torch import check, fingerprint, optimizers, pins, watch

with_other_device = pytest.mark.skipif(
    torch.backends.cuda.is_built() or torch.__version__ < (2, 10), reason="it needs a CPU build of torch 2.10 or later"
)
RECOMPUTED = """
    import threading, torch
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.utils.checkpoint import checkpoint
    from other_device import move
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer, threads = torch.optim.SGD(model.parameters(), 0.01), set()
    scaler = {scaler}
    def block(x):
        threads.add(threading.get_ident())
        hidden = model[1](move(x))
        return move(hidden + {extra})
    for step in range(6):
        x = move(model[0](torch.randn(3, 4)))
        loss = move(checkpoint(block, x, use_reentrant=True, preserve_rng_state=False)).half().square().sum().float()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print("threads", len(threads), "scale", scaler.get_scale())
"""


def watch_recomputed(project, scaler, extra):
    shutil.copy(SCRIPTS / "other_device.py", project.folder)
    project.environment["GLOO_SOCKET_IFNAME"] = links.loopback()
    project.script(RECOMPUTED.format(scaler=scaler, extra=extra))
    return project.diagnose("watch", "--", "python", "train.py")


@pytest.mark.slow
@with_other_device
@pytest.mark.parametrize("scaler", ["torch.amp.GradScaler", "ShardedGradScaler"])
def test_a_scalers_overflow_is_no_fault_when_the_devices_thread_recomputes(project, scaler):
    result = watch_recomputed(project, f"{scaler}('cpu', init_scale=2.0**17)", "0")
    assert result["verdict"] == "finite", result["text"]
    assert "threads 2" in result["text"]
    assert "scale 131072" not in result["text"]


@pytest.mark.slow
@with_other_device
def test_a_recomputed_op_is_blamed_at_its_own_line(project):
    result = watch_recomputed(project, "torch.amp.GradScaler('cpu', enabled=False)", "(hidden * 0).sqrt()")
    (finding,) = result["findings"]
    assert (finding["op"], finding["stage"], finding["line"]) == ("aten.sqrt", "backward", 13), result["text"]


@pytest.mark.slow
@with_other_device
def test_can_fork_tells_when_autograd_refuses_a_fork(project):
    shutil.copy(SCRIPTS / "other_device.py", project.folder)
    project.script("""
        import os, time, torch, other_device
        from samerun.frameworks.torch.runtime import can_fork
        for _ in range(2):
            if not os.fork():
                torch.ones(1, requires_grad=True).backward()
                os._exit(0)
            print(can_fork(), os.wait()[1] == 0, flush=True)
            torch.ones(1, requires_grad=True).backward()
            time.sleep(1)  # the device's thread takes its name only once it has been scheduled
    """)
    done = project.call("python", "train.py")
    assert done.stdout == "True True\nFalse False\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_an_update_on_the_cpu_does_not_ask_for_a_gpu(monkeypatch, name):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = optimizers.build(Rule(name, (0.9, 0.999), 1e-8, 0, 0.9), [Group({"weight": weight}, 0.1, 0)])
    weight.grad = torch.ones(1)
    for module, function in ((torch.cuda, "is_available"), (torch.accelerator, "current_accelerator")):
        monkeypatch.setattr(module, function, lambda **_: pytest.fail("a forked process would have raised"))
    optimizer.step(1)
    assert weight.item() < 1


def test_the_generators_of_all_gpus_are_followed(monkeypatch):
    generator, offsets = pins.generator(), [0, 0]
    at_first = generator.position()
    on_gpu = [SimpleNamespace(get_offset=lambda at=at: offsets[at]) for at in range(2)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", on_gpu)
    assert generator.position() == at_first
    offsets[1] = 4
    assert generator.position() != at_first
    assert check._generators((), {})[1:] == on_gpu


@pytest.mark.parametrize("read", [fingerprint.digests, watch.norms])
def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch, read):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        read([torch.ones(2)])


def test_the_padding_of_attentions_log_sum_exp_is_not_followed():
    name = "_scaled_dot_product_efficient_attention_backward"
    op, finite, padded = getattr(torch.ops.aten, name).default, torch.ones(1), torch.tensor([0, torch.inf])
    read = watch._read(op, name, (*[finite] * 6, padded, finite, finite, 0.0, [True] * 4), {})
    assert [tensor is finite for tensor in read] == [True] * 8


def test_a_paddle_generators_position_holds_no_address():
    first, second = paddle.base.core.Generator(), paddle.base.core.Generator()
    for generator in (first, second):
        generator.manual_seed(7)
    assert {paddle_generators.gpu_position(generator.get_state()) for generator in (first, second)} == {"-1 7 0"}


def test_paddle_trains_on_a_gpu_with_the_flags_that_its_build_has(monkeypatch):
    monkeypatch.setattr(paddle, "set_device", lambda _: None)
    with paddle_runtime.exact("gpu"):
        assert paddle.get_flags(list(paddle_pins.switches())) == paddle_pins.switches()


@pytest.mark.slow
def test_the_launcher_of_gpu_workers_passes_on_their_status(project):
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    for status in (0, 1, 2):
        project.write("worker.py", f"raise SystemExit({status})")
        done = project.call("python", "-m", "samerun.frameworks.torch.launcher", *local, "worker.py")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
