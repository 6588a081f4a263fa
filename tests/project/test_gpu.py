"""`check`, `--pin`, `watch`, the guard and `align` on a CUDA device."""

import pytest

pytestmark = pytest.mark.gpu

SCRIPT = """
    import torch, torch.nn.functional as F
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        x, index = model(torch.randn(65536, 64, device="cuda")), torch.randint(0, 16, (65536,), device="cuda")
        ({expression}).square().mean().backward()
        optimizer.step()
    print(model.weight.double().sum().item())
"""
ATTENTION = "F.scaled_dot_product_attention(*[x[:8192].view(1, 2, 4096, 64){}] * 3).float()"
# The words that the op's name must hold, then what tells two cases of it apart.
RACES = {
    "index_add": "x.new_zeros(16, 64).index_add_(0, index, x) / 4096",
    "scatter_add": "x.new_zeros(16, 64).scatter_add(0, index[:, None].expand_as(x), x) / 4096",
    "index_add-backward": "x.index_select(0, index) - x.detach()",
    "attention": ATTENTION.format(""),
    # Other kernels serve half precision: flash attention, and on recent GPUs cuDNN's.
    "attention-bf16": ATTENTION.format(".bfloat16()"),
    "upsample_bilinear2d": "F.interpolate(x[:64].view(1, 4, 32, 32), scale_factor=8.0, mode='bilinear')",
    "convolution_backward": "F.conv2d(x.view(64, 4, 128, 128), model.weight[:4, :36].view(4, 4, 3, 3))",
}
NET = """
    import os, sys, torch
    from torch import nn
    {seed}
    layers = nn.ModuleList([nn.Embedding(50, 16), nn.LSTM(16, 16, 2, dropout=0.1), nn.Dropout(), nn.Linear(16, 50)])
    embed, lstm, dropout, head = layers.cuda()
    optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
    for step in range(6):
        ids = torch.randint(50, (8, 4)).cuda()
        loss = nn.functional.cross_entropy(head(dropout(lstm(embed(ids))[0])).flatten(0, 1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item())
"""


def only_finding(result):
    assert len(result["findings"]) == 1, result["text"]
    print(result["text"])
    return result["findings"][0]


def runs_agree(project, *options):
    first, second = (project.record(out, *options) for out in "ab")
    assert first.stdout == second.stdout != "", first.stderr
    assert "not pinned" not in first.stderr
    return project.diagnose("diff", "a", "b")["verdict"] == "identical"


@pytest.mark.parametrize("name", RACES)
def test_a_cuda_race_is_found_and_its_workaround_works(project, name):
    project.script(SCRIPT.format(expression=RACES[name]))
    finding = only_finding(project.check())
    assert (finding["kind"], finding["line"], finding["confirmed"]) == ("nondeterministic-kernel", 7, True)
    assert name.partition("-")[0] in finding["op"]
    assert runs_agree(project, *finding["workaround"].partition(" -- ")[0].split()[2:])


def test_pin_ends_all_those_races(project):
    project.script(SCRIPT.format(expression=" + ".join(f"({each}).square().mean()" for each in RACES.values())))
    assert runs_agree(project, "--pin")


def test_an_op_that_cannot_be_pinned_is_named(project):
    project.script(SCRIPT.format(expression="F.adaptive_avg_pool2d(x[None, None], 3)"))
    assert "not pinned: adaptive_avg_pool2d_backward" in project.record("a", "--pin").stderr


def test_dropout_on_the_last_gpu_is_not_blamed_for_a_race(project):
    script = SCRIPT.format(expression=f"F.dropout({RACES['index_add']})")
    last = "torch.cuda.device_count() - 1"
    project.script(script.replace(".cuda()", f".cuda({last})").replace('"cuda"', last))
    finding = only_finding(project.check())
    assert ("index_add" in finding["op"], finding["confirmed"]) == (True, True)


def test_a_race_in_a_compiled_kernel_is_found(project):
    project.script(SCRIPT.format(expression=f"torch.compile(lambda x, index: {RACES['index_add']})(x, index)"))
    finding = only_finding(project.check())
    assert (finding["kind"], finding["confirmed"]) == ("nondeterministic-kernel", True)


def test_a_healthy_script_repeats_and_keeps_its_bits(project):
    project.script(NET.format(seed="torch.manual_seed(0)"))
    result = project.check()
    assert result["verdict"] == "identical", result["text"]
    assert project.record("a").stdout == project.call("python", "train.py").stdout != ""


def test_an_unseeded_gpu_generator_is_found(project):
    project.script(NET.format(seed="torch.default_generator.manual_seed(0)"))
    finding = only_finding(project.check())
    assert (finding["kind"], finding["confirmed"]) == ("unseeded-rng", True)


def test_a_graph_captured_by_hand_is_no_pass(project):
    project.script("""
        import torch
        model, x, graph = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda(), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        with torch.cuda.graph(graph):
            step()
        graph.replay()
        print("replayed")
    """)
    result = project.check()
    assert result["verdict"] == "inconclusive" and "CUDA graph" in result["text"]
    assert project.record("a").stdout == "replayed\n"


def test_the_compilers_own_graphs_keep_their_bits(project):
    project.script(SCRIPT.format(expression="torch.compile(F.gelu, mode='reduce-overhead')(x)"))
    done = project.record("a")
    assert done.stdout == project.call("python", "train.py").stdout != "", done.stderr
    project.record("b")
    assert project.diagnose("diff", "a", "b")["verdict"] == "identical"


def test_a_race_is_found_under_nccl(project):
    wrapped = "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())"
    script = SCRIPT.format(expression=RACES["index_add"]).replace("torch.nn.Linear(64, 64).cuda()", wrapped)
    script = script.replace("torch.manual_seed(0)", "torch.manual_seed(0), torch.distributed.init_process_group()")
    project.script(
        script.replace("print(model.weight.double().sum().item())", "torch.distributed.destroy_process_group()")
    )
    launch = ("python", "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    project.environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    finding = only_finding(project.check(command=(*launch, "--local-addr=127.0.0.1", "train.py")))
    assert ("index_add" in finding["op"], finding["line"], finding["confirmed"]) == (True, 7, True)


@pytest.mark.parametrize("restored", [False, True])
def test_a_resume_that_forgets_the_gpu_generator(project, restored):
    project.script(f"""
        import sys, torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).cuda()
        optimizer, first = torch.optim.AdamW(model.parameters()), 0
        if sys.argv[1:]:
            weights, moments, first, generator = torch.load("a.pt")
            model.load_state_dict(weights), optimizer.load_state_dict(moments)
            if {restored}:
                torch.cuda.set_rng_state(generator)
        for step in range(first, 12):
            optimizer.zero_grad()
            model(torch.ones(4, 8).cuda()).square().mean().backward()
            optimizer.step()
            if step % 4 == 3:
                torch.save((model.state_dict(), optimizer.state_dict(), step + 1, torch.cuda.get_rng_state()), "a.pt")
    """)
    result = project.check("--resume-with", "python train.py resume")
    if restored:
        assert result["verdict"] == "identical", result["text"]
    else:
        finding = only_finding(result)
        assert (finding["kind"], finding["confirmed"], "cuda" in finding["fix"]) == ("lost-rng", True, True)


@pytest.mark.parametrize(
    ("stage", "op", "expression"),
    [("forward", "exp", "(x.half() * _ * 4).exp().float() * 1e-9"), ("backward", "sqrt", "(x * (_ < 2)).abs().sqrt()")],
)
def test_watch_names_the_op(project, stage, op, expression):
    project.script(SCRIPT.format(expression=expression))
    finding = only_finding(project.diagnose("watch", "--", "python", "train.py"))
    assert (finding["stage"], finding["line"], finding["confirmed"]) == (stage, 7, True)
    assert op in finding["op"] + finding["message"]


@pytest.mark.parametrize("fused", [False, True])
def test_watch_and_the_guard_leave_a_scalers_overflows_to_it(project, fused):
    project.script(f"""
        import torch
        from torch.utils.checkpoint import checkpoint
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused={fused})
        scaler = torch.amp.GradScaler(init_scale=2.0**24)
        for _ in range(20):
            with torch.autocast("cuda"):
                outputs = checkpoint(model[1], model[0](torch.randn(4, 8, device="cuda")), use_reentrant=True)
            optimizer.zero_grad()
            scaler.scale(outputs.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2**24
        print(model[0].weight.sum().item())
    """)
    result = project.diagnose("watch", "--", "python", "train.py")
    assert result["verdict"] == "finite", result["text"]
    assert project.record("a", "--guard").stdout == project.call("python", "train.py").stdout != ""


@pytest.mark.parametrize("epsilon", ["1e-5", "1e-1"])
def test_align_compares_a_gpu_port_with_a_cpu_reference(project, epsilon):
    script = """
        import torch
        from torch import nn
        torch.manual_seed(0)
        norm = nn.LayerNorm(8, eps={})
        model = nn.Sequential(nn.Linear(4, 8), norm, nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 3)).to("{device}")
        optimizer = torch.optim.AdamW(model.parameters())
        for x, y in zip(torch.randn(6, 16, 4).to("{device}"), torch.randint(3, (6, 16)).to("{device}")):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    """
    project.write("ref.py", script.format("1e-5", device="cpu"))
    project.write("port.py", script.format(epsilon, device="cuda"))
    result = project.diagnose("align", "--ref", "python ref.py", "--port", "python port.py")
    if epsilon == "1e-5":
        assert result["verdict"] == "aligned", result["text"]
    else:
        assert only_finding(result)["module"] == "1"


def test_the_device_hash_is_the_same_on_the_gpu():
    import torch

    from samerun.frameworks.torch.fingerprint import digests

    values = torch.randn(300_001, generator=torch.Generator().manual_seed(0))
    tensors = [values, values.bfloat16(), values > 0, values[::2], values.double(), values[:9], values[0]]
    tensors += [tensor.flip(list(range(tensor.ndim))) for tensor in tensors] + [values.repeat(20)]
    assert digests([tensor.cuda() for tensor in tensors]) == digests(tensors, as_on_device=True)
