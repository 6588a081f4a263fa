"""The hashes see order, sign, shape and single bits, in both frameworks. The device hash is run on CPU tensors."""

import numpy as np
import paddle
import pytest
import torch

from samerun import frameworks
from samerun.frameworks import hashing
from samerun.frameworks.paddle import pinned_op
from samerun.frameworks.torch import check as torch_check
from samerun.frameworks.torch import graphs

MAKERS = {"torch": torch.tensor, "paddle": paddle.to_tensor}


@pytest.fixture(params=[(name, device) for name in MAKERS for device in (False, True)], ids=str)
def digest(request):
    name, as_on_device = request.param

    def digest(values, change=lambda tensor: tensor):
        return frameworks.load(name).fingerprint.digests([change(MAKERS[name](values))], as_on_device=as_on_device)[0]

    return digest


def test_small_changes_show(digest):
    rng = np.random.default_rng(0)
    values = rng.normal(size=2 * hashing.ROW + 10).astype("float32")
    variants = [values, values[:-1], values.reshape(2, -1), values.view("int32"), np.zeros(4, "float32")]
    variants += [np.ones(4, "float32"), -np.zeros(4, "float32"), np.roll(values, hashing.ROW)]
    for first, second in [(0, hashing.ROW), (0, len(values) - 1), *rng.choice(len(values), (30, 2), replace=False)]:
        swapped, negated, nudged = values.copy(), values.copy(), values.copy()
        swapped[[first, second]] = values[[second, first]]
        negated[[first, second]] *= -1
        nudged[[first, second]] = np.nextafter(values[[first, second]], np.float32([np.inf, -np.inf]))
        variants += [swapped, negated, nudged]
    assert len(set(map(digest, variants))) == len(variants)
    assert digest(values) == digest(values.copy())


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float64", "complex64"])
def test_every_type_and_shape(digest, dtype):
    arrays = [np.array(values).astype(dtype) for values in (1, 0, [1], [], [0, 1, 1], [1, 0, 1])]
    assert len(set(map(digest, arrays))) == len(arrays)


def test_a_view_is_hashed_by_its_values(digest):
    values = np.arange(24, dtype="float32").reshape(4, 6)
    for view in (lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x[2:3, 3]):
        assert digest(values, view) == digest(view(values).copy())


def test_the_device_hash_is_one_function_in_both_frameworks_and_for_any_thread_count():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, hashing.ROW + 5).astype("int32")
    weights = hashing.row_weights()
    expected = [int((row.astype("int64") * weights[: len(row)]).sum()) for row in np.split(words, [hashing.ROW])]
    for (name, make), dtype in zip(MAKERS.items(), ("torch.int32", "INT32"), strict=True):
        digest = hashing.mix(hashing.mix(hashing.describe(dtype, words.shape), expected[:1]), expected[1:])
        assert frameworks.load(name).fingerprint.digests([make(words)], as_on_device=True) == [digest]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.bool, torch.complex64])
def test_tensors_that_are_summed_together_keep_their_own_device_hash(dtype):
    torch.manual_seed(0)
    shapes = [(), (0,), (3, 5), (hashing.ROW,), (2, hashing.ROW + 1)] * 3 + [(hashing.ROW * 30,)] * 3
    tensors = [torch.randint(2, shape).to(dtype) for shape in shapes]
    digests = frameworks.load("torch").fingerprint.digests
    with torch.autocast("cpu", torch.bfloat16):
        assert digests(tensors, as_on_device=True) == [digests([each], as_on_device=True)[0] for each in tensors]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]]),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged),
    ],
)
def test_torchs_other_kinds_of_tensor(convert):
    values = torch.tensor([[1.0, 0.0], [2.0, 3.0]])
    first, same, other = frameworks.load("torch").fingerprint.digests([convert(x) for x in (values, +values, -values)])
    assert first == same != other


def test_tensors_without_memory_do_not_crash():
    freed = torch.ones(10**6)
    freed.untyped_storage().resize_(0)
    lazy, fingerprint = torch.nn.LazyLinear(2).weight, frameworks.load("torch").fingerprint
    assert fingerprint.digests([torch.ones(2, device="meta"), freed, lazy, None]) == [0] * 4
    seen = []
    torch.func.vmap(lambda row: seen.extend(fingerprint.digests([row])) or row)(torch.ones(2, 2))
    assert seen == fingerprint.digests([torch.ones(2, 2)])


def test_paddles_sparse_gradient():
    def gradient_digest(ids):
        table = paddle.nn.Embedding(5, 2, sparse=True)
        table(paddle.to_tensor(ids)).sum().backward()
        framework = frameworks.load("paddle")
        return framework.fingerprint.digests([framework.state.gradient(table.weight)])

    assert gradient_digest([1, 2]) == gradient_digest([1, 2]) != gradient_digest([1, 3])


def test_torch_losses_give_up_their_targets():
    logits, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([2, 0])
    loss = torch.nn.functional.cross_entropy(logits, labels) / 2 + logits.gather(1, labels[:, None]).sum()
    assert [target.tolist() for target in graphs.saved_targets(loss)] == [[2, 0]]
    assert graphs.gpu_hazards([loss]) == ["gather"]


def test_a_torch_op_on_host_copies_writes_back():
    target, index, ones = torch.zeros(3), torch.tensor([1, 1]), torch.ones(2)
    result = torch_check.run_on_host(torch.ops.aten.index_add_.default, (target, 0, index, ones), {}, always_copy=True)
    assert result is target
    assert target.tolist() == [0, 2, 0]


@pytest.mark.parametrize("always_copy", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_pinned_paddle_op_keeps_values_and_gradients(in_place, always_copy):
    def compute(op):
        left, right = (paddle.to_tensor(values, stop_gradient=False) for values in ([1.0, 2.0], [3.0, 4.0]))
        result = op(left * 2, right)
        result.square().sum().backward()
        return result.tolist(), left.grad.tolist(), right.grad.tolist()

    op = paddle._C_ops.subtract_ if in_place else paddle._C_ops.multiply
    assert compute(pinned_op.pin(op, in_place=in_place, always_copy=always_copy)) == compute(op)
