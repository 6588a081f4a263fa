"""Train a BERT classifier, and print the wall-clock seconds of each turn as JSON.

A turn is one step on a CPU. On a GPU it is several, with no wait for the device between them. An option changes every
other turn, so that both kinds see the same machine load.
"""

import argparse
import contextlib
import copy
import json
import time

import torch
from torch.utils._debug_mode import DebugMode
from transformers import BertConfig, BertForSequenceClassification
from transformers.debug_utils import DebugUnderflowOverflow

import samerun

CHANGES = {
    "--alternate": "under samerun, it goes unrecorded",
    "--guard": "it asks a samerun.Guard",
    "--peer": "it runs under torch's DebugMode with tensor hashes",
    "--anomaly": "it runs under torch's detect_anomaly",
    "--underflow": "it runs under transformers' DebugUnderflowOverflow",
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("turns", type=int)
parser.add_argument("--size", default="2x128", help="layers x width")
parser.add_argument("--batch", default="32x64", help="rows x tokens")
parser.add_argument("--gpu", choices=["fp32", "bf16"])
for flag, meaning in CHANGES.items():
    parser.add_argument(flag, dest="change", action="store_const", const=flag, help=meaning)
parser.add_argument("--evaluate", action="store_true", help="a turn scores a batch, and trains nothing")
options = parser.parse_args()
(layers, width), (rows, tokens) = (map(int, each.split("x")) for each in (options.size, options.batch))
device, steps_in_a_turn = ("cuda", 4) if options.gpu else ("cpu", 1)


@contextlib.contextmanager
def unrecorded():
    from samerun.frameworks.position import own_work

    with own_work():
        yield


@contextlib.contextmanager
def debug_mode():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


@torch.no_grad()
def score(ids, labels):
    outputs = model(input_ids=ids, labels=labels)
    return outputs.loss.item(), (outputs.logits.argmax(1) == labels).sum().item()


torch.manual_seed(0)
config = BertConfig(
    hidden_size=width, num_hidden_layers=layers, num_attention_heads=width // 64, intermediate_size=4 * width
)
model = other_model = BertForSequenceClassification(config).to(device).train(not options.evaluate)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
guard = samerun.Guard(model, optimizer) if options.change == "--guard" else None
if options.change == "--underflow":  # its hooks cannot be removed, so they go on a twin with the same parameters
    other_model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    DebugUnderflowOverflow(other_model)
contexts = {"--alternate": unrecorded, "--peer": debug_mode, "--anomaly": torch.autograd.detect_anomaly}
every_other = contexts.get(options.change, contextlib.nullcontext)
seconds = []
for turn in range(options.turns):
    all_ids = torch.randint(0, config.vocab_size, (steps_in_a_turn, rows, tokens), device=device)
    labels = torch.randint(0, 2, (rows,), device=device)
    start = time.perf_counter()
    for ids in all_ids:
        with every_other() if turn % 2 else contextlib.nullcontext():
            if options.evaluate:
                score(ids, labels)
                continue
            with torch.autocast(device, torch.bfloat16, enabled=options.gpu == "bf16"):
                loss = (other_model if turn % 2 else model)(input_ids=ids, labels=labels).loss
            loss.backward()
            if guard is None or not turn % 2 or guard.allows(loss):
                optimizer.step()
            optimizer.zero_grad()
    if options.gpu:
        torch.cuda.synchronize()
    seconds.append((time.perf_counter() - start) / steps_in_a_turn)
print(json.dumps(seconds))
