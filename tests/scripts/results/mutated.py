"""A healthy training in either framework, with one value spoiled on request.

usage: mutated.py FRAMEWORK [TARGET STEP CHOICE DAMAGE], where DAMAGE is the number of a bit, or nan.
"""

import copy
import ctypes
import importlib
import math
import sys

import numpy

name, (target, when, choice, damage) = sys.argv[1], sys.argv[2:] or ("", "-1", "0", "")
lib, is_torch, STEPS = importlib.import_module(name), name == "torch", 12
nn, loss_of = lib.nn, lib.nn.functional.cross_entropy
tensor = lib.tensor if is_torch else lib.to_tensor


def spoil(kind, now, tensors):
    """Straight in memory, as a faulty device would: no op and no read shows it."""
    if kind != target or now != int(when):
        return
    tensors = [each for each in tensors if "float32" in str(each.dtype) and math.prod(each.shape) > 1]
    chosen = tensors[int(choice) % len(tensors)]
    word = ctypes.c_uint32.from_address(chosen.data_ptr() + 4 * (int(choice) % math.prod(chosen.shape)))
    word.value = 0x7FC00000 if damage == "nan" else word.value ^ 1 << int(damage)


def rows(seed):
    rng = numpy.random.default_rng(seed)
    return tensor(rng.normal(size=(16, 6)).astype("float32")), tensor(rng.integers(3, size=16))


def moments():
    if is_torch:
        return [each for state in optimizer.state.values() for each in state.values()]
    return [each for key, each in optimizer.state_dict().items() if "moment" in key]


def evaluate(network, step):
    network.eval()
    inputs, labels = rows(100)
    hook = network.register_forward_hook if is_torch else network.register_forward_post_hook
    handle = hook(lambda _, __, outputs: spoil("evaluation", step, [outputs]))
    with lib.no_grad():
        outputs = network(inputs)
        spoil("evaluation, later", step, [outputs])
        print(step, repr(loss_of(outputs, labels).item()), (outputs.argmax(1) == labels).sum().item())
    handle.remove()
    network.train()


def save(network, step):
    state = {key: each.detach().clone() for key, each in network.state_dict().items()}
    spoil("saved", step, state.values())
    lib.save({"model": state, "step": step}, f"model-{step}.bin")


(lib.manual_seed if is_torch else lib.seed)(0)
if is_torch:
    lib.set_num_threads(1)
norm = nn.BatchNorm1d(8) if is_torch else nn.BatchNorm1D(8)
model = nn.Sequential(nn.Linear(6, 8), norm, nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
average = copy.deepcopy(model)
optimizer = (
    lib.optim.Adam(model.parameters(), 0.01) if is_torch else lib.optimizer.Adam(0.01, parameters=model.parameters())
)
for step in range(STEPS):
    inputs, labels = rows(step)
    spoil("batch", step, [inputs])
    loss_of(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad() if is_torch else optimizer.clear_grad()
    spoil("weight", step, [*model[0].parameters(), *model[4].parameters()])
    spoil("buffer", step, [norm.running_mean, norm.running_var] if is_torch else [norm._mean, norm._variance])
    spoil("optimizer", step, moments())
    with lib.no_grad():
        for kept, live in zip(average.parameters(), model.parameters(), strict=True):
            kept.lerp_(live, 0.25)
    spoil("average", step, average.parameters())
    if step % 4 == 3:
        evaluate(model, step)
        save(model, step)
evaluate(average, STEPS)
save(average, STEPS)
