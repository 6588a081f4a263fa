"""Two processes that update one model, each with a seed of its own. The first usually ends before the second begins."""

import time

import torch


def work(rank):
    time.sleep(rank)
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(torch.randn(8, 8)).square().mean().backward()
        optimizer.step()  # cause: data-order


torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Linear(8, 8).share_memory()
torch.optim.SGD(model.parameters(), 0.01)  # so that the workers need import nothing more
context = torch.multiprocessing.get_context("fork")
workers = [context.Process(target=work, args=[rank]) for rank in range(2)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
