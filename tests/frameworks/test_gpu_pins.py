"""Pins and the guard, on imitations of what only a GPU has."""

import collections
import os
import pickle
import textwrap
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from forks import ForkServer
from torch.utils import _pytree

from samerun.diagnose import run as run_command
from samerun.diagnose.lab.launch import environment_for
from samerun.frameworks.torch import check, generators, pins, tensors
from samerun.record import supervision
from samerun.record.plan import AlignPlan, CheckPlan, Pins, Plan, RunPlan, Source

ON_A_GPU = """
    import torch
    from torch.utils import _pytree

    class OnGpu(torch.Tensor):
        is_cpu = False

        def to(self, *_, **__):
            return self.as_subclass(torch.Tensor).clone()

    library = torch.library.Library("vendor", "DEF")

    def define(name, kernel):
        def on_gpu_only(x):
            if type(x) is not OnGpu:
                raise NotImplementedError("no CPU kernel")
            return kernel(x.as_subclass(torch.Tensor).clone())

        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, on_gpu_only, "CPU")
        return getattr(torch.ops.vendor, name)

    def switches(x):
        strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        print(torch.are_deterministic_algorithms_enabled(), strict, torch.backends.cudnn.benchmark)
        return x

    OnGpu.__torch_function__ = torch._C._disabled_torch_function_impl
    torch.backends.cudnn.benchmark = True
    x = torch.ones(2).as_subclass(OnGpu)
    define("attend", switches)(x)
    define("place", lambda x: x.put_(torch.tensor([0]), torch.ones(1)))(x)
    x.exp()
    switches(x)
"""


@pytest.fixture(scope="module")
def server():
    with ForkServer("torch") as started:
        yield started


def recorded(server, folder, script, plan=None):
    """The run, and the lines that it printed."""
    (folder / "train.py").write_text(textwrap.dedent(script))
    run = server.record(folder, folder / "train.py", plan=plan)
    return run, (folder / "output.txt").read_text().splitlines()


def test_pin_op_says_what_could_not_leave_the_gpu(server, tmp_path):
    plan = run_command.plan_for(pin=False, ops=["attend", "place", "exp"], seed=0)
    run, printed = recorded(server, tmp_path, ON_A_GPU, plan)
    assert printed[0] == "True True False"
    assert run_command._pin_report(run, plan) == [
        "vendor.attend has no CPU kernel, so it ran on its device, under the determinism switch",
        "not pinned: vendor.place has neither a CPU kernel nor a deterministic form",
        "ran exp on one CPU thread",
    ]


def test_a_switched_op_stays_on_its_gpu_and_alone_gets_the_switch(server, tmp_path):
    _, printed = recorded(server, tmp_path, ON_A_GPU, Plan(RunPlan(), Pins(switched_ops=("vendor.attend",))))
    assert printed == ["True False False", "False True True"]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_attentions_backward_op_passes_through_python_and_is_strict(server, tmp_path, compiled):
    script = f"""
        import torch
        from torch.utils._python_dispatch import _get_current_dispatch_mode

        def say(name):
            print(name, torch.is_deterministic_algorithms_warn_only_enabled(), _get_current_dispatch_mode())

        def forward(q, *_, **__):
            return q.clone(), q.new_zeros(1, 1, 32), torch.tensor(0), torch.tensor(0)

        def backward(gradient, *_, **__):
            say("attention")
            return gradient.clone(), gradient.clone(), gradient.clone(), None

        def attend(q):
            return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)[0]

        library = torch.library.Library("aten", "IMPL")
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        x = torch.ones(1, 1, 2, 2, requires_grad=True)
        (q := x * 2).register_hook(lambda _: say("next"))
        (torch.compile(attend, backend="aot_eager") if {compiled} else attend)(q).sum().backward()
        print(x.grad.unique().item())
    """
    _, printed = recorded(server, tmp_path, script, Plan(RunPlan(), Pins((Source.KERNELS,))))
    assert printed == ["attention False None", "next True None", "6.0"]


def test_warnings_are_heard_whatever_the_script_does_with_them(monkeypatch):
    for name in ("_filters_mutated", "_filters_mutated_lock_held"):  # so that they are put back
        monkeypatch.setattr(warnings, name, getattr(warnings, name, None), raising=False)
    heard = []
    with warnings.catch_warnings(record=True) as shown:
        pins._hear_warnings(heard.append)
        warnings.resetwarnings()
        warnings.warn("shown", stacklevel=1)
        warnings.filterwarnings("ignore")
        warnings.warn("ignored", stacklevel=1)
        sent_to_workers = pickle.loads(pickle.dumps(warnings.filters))
    assert (heard, [str(each.message) for each in shown]) == (["shown", "ignored"], ["shown"])
    assert not sent_to_workers[0][1].match("anything")


def test_pin_reaches_flash_attention_through_transformers(monkeypatch):
    from transformers.modeling_flash_attention_utils import _process_flash_attention_kwargs

    plan = run_command.plan_for(pin=True, ops=[], seed=0)
    monkeypatch.setattr(os, "environ", environment_for(plan, Path("plan.json")))
    supported = collections.defaultdict(bool, deterministic=True)
    given = _process_flash_attention_kwargs(2, 2, False, supports_mapping=supported)
    assert given["deterministic"] is True


def test_align_switches_tf32_off_for_both_frameworks(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    plans = Plan(AlignPlan("port", "tape", 1)), Plan(CheckPlan())
    assert [environment_for(plan, Path("plan.json"))["NVIDIA_TF32_OVERRIDE"] for plan in plans] == ["0", "1"]


class OnMps(torch.Tensor):
    """It refuses float64, until it is moved to the host."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if any(torch.is_tensor(each) and each.dtype is torch.float64 for each in _pytree.tree_leaves(result)):
                raise TypeError("the MPS framework doesn't support float64")
        return result


def test_the_guards_norms_need_no_float64_on_the_device():
    values = torch.tensor([3.0, 4.0]).as_subclass(OnMps)
    with pytest.raises(TypeError):
        values.double()
    assert tensors.norms([values, values.half()]) == [5, 5]


def test_the_generator_of_mps_is_followed_once_the_script_uses_that_device(monkeypatch):
    on_mps, memory = torch.Generator(), SimpleNamespace(used=0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", on_mps)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: memory.used)
    assert "mps" not in generators.global_generator().save
    position = pins.generator().position()

    memory.used = 1
    access = generators.global_generator()
    assert (pins.generator().position(), check._generators((), {})[1:]) == (position, [on_mps])
    states, saved, drawn = access.read(), eval(access.save), torch.rand(1, generator=on_mps)
    assert access.mark(access.read()) != access.mark(states) and pins.generator().position() != position
    access.write(states)
    assert torch.rand(1, generator=on_mps) == drawn
    exec(access.load.format(saved="saved"), {"torch": torch, "saved": saved})
    assert torch.rand(1, generator=on_mps) == drawn


SHARDED = """
    import os, samerun, torch
    from torch import distributed, nn
    from torch.distributed import fsdp
    from samerun.frameworks import links

    os.environ["GLOO_SOCKET_IFNAME"] = links.loopback()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
"""


@pytest.mark.parametrize("original_parameters", [False, True])
def test_the_guard_gathers_nothing_under_fsdp1_and_still_restores_buffers(server, tmp_path, original_parameters):
    script = f"""{SHARDED}
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params={original_parameters})
    model.register_state_dict_pre_hook(lambda *_: print("gathered"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = samerun.Guard(model, optimizer)
    for factor in (1, float("nan"), 1):
        (loss := model(torch.randn(8, 4) * factor).square().mean()).backward()
        print(guard.allows(loss))
        optimizer.step()
        optimizer.zero_grad()
    print(*guard.state_dict()["buffers"])
    """
    _, printed = recorded(server, tmp_path, script)
    assert printed == ["True", "False", "True", "1.running_mean 1.running_var 1.num_batches_tracked"]


@pytest.mark.parametrize("original_parameters", [False, True])
def test_a_guards_state_of_format_1_loads_under_fsdp1(server, tmp_path, original_parameters):
    script = f"""{SHARDED}
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params={original_parameters})
    guard = samerun.Guard(model, torch.optim.SGD(model.parameters(), 0.1))
    gathered = model.state_dict()
    shards = {{f"parameter {{at}}": each.detach() + 1 for at, each in enumerate(model.parameters())}}
    good = {{"weights": shards | gathered, "optimizer": {{}}}}
    guard.load_state_dict(guard.state_dict() | {{"format": 1, "good": good, "buffers": gathered}})
    state = guard.state_dict()
    print(*state["buffers"])
    print([a is b for a, b in zip(state["good"]["weights"].values(), shards.values())] == [True] * len(shards))
    """
    assert recorded(server, tmp_path, script)[1] == ["1.running_mean 1.running_var 1.num_batches_tracked", "True"]


def test_sharded_optimizer_state_goes_to_the_host_and_comes_back(server, tmp_path):
    script = f"""{SHARDED}
    from torch.utils._python_dispatch import TorchDispatchMode
    from samerun.frameworks.torch import optimizers

    class Moves(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if op is torch.ops.aten._to_copy.default and types:
                print(type(args[0]).__name__, kwargs["device"])
            return op(*args, **(kwargs or {{}}))

    mesh = distributed.device_mesh.init_device_mesh("cpu", (1,))
    weight = nn.Parameter(distributed.tensor.distribute_tensor(torch.ones(2), mesh, [distributed.tensor.Shard(0)]))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.1, momentum=0.5)
    optimizer.step()
    with Moves():
        snapshot = optimizers.snapshot(optimizer)
    optimizer.step()
    optimizers.revert(optimizer, snapshot)
    print(optimizer.state[weight]["momentum_buffer"].full_tensor().tolist())
    """
    assert recorded(server, tmp_path, script)[1] == ["DTensor cpu", "[1.0, 1.0]"]


@pytest.mark.parametrize("is_rerun", [False, True])
def test_a_rerun_keeps_a_destroyed_group_until_its_exit(server, tmp_path, is_rerun):
    script = f"""{SHARDED}
    import weakref
    group = weakref.ref(distributed.group.WORLD)
    distributed.destroy_process_group()
    print(group() is not None)
    """
    (tmp_path / "record").mkdir()
    (tmp_path / "record" / supervision.RUNNING_FILE).write_text(supervision.machine())
    plan = Plan(CheckPlan(), supervisor=os.getpid() if is_rerun else None)
    assert recorded(server, tmp_path, script, plan)[1] == [str(is_rerun)]
