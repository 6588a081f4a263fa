import torch


def cross_entropy(logits, labels, naive):
    if not naive:
        return torch.nn.functional.cross_entropy(logits, labels)
    odds = logits.exp()  # softmax: forward, step 6
    return -(odds[range(len(labels)), labels] / odds.sum(1)).log().mean()


def train(model, loader, optimizer, sharpness, args):
    model.train()
    for images, labels in loader:
        logits = sharpness * model(images.to(args.device))
        loss = cross_entropy(logits, labels.to(args.device), naive=args.fault == "softmax")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, loader, args):
    model.eval()
    losses = [cross_entropy(model(x.to(args.device)), y.to(args.device), naive=False) for x, y in loader]
    return torch.stack(losses).mean().item()
