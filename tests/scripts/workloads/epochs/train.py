"""Epochs with an evaluation between them, which steers the rate and keeps the best weights."""

from pathlib import Path

import engine
import options
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

args = options.parser("warm", "softmax").parse_args()
torch.manual_seed(args.seed)
training, held_out = random_split(TensorDataset(torch.randn(32, 1, 6, 6), torch.randint(3, (32,))), [24, 8])
layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, 3)
model = nn.Sequential(*layers).to(args.device)
best, best_loss = Path("best.pt"), float("inf")
if args.fault == "warm" and best.exists():
    model.load_state_dict(torch.load(best))  # warm: leftover-state
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

for epoch, sharpness in enumerate([1, 2, 500]):
    engine.train(model, DataLoader(training, 8, shuffle=True), optimizer, sharpness, args)
    loss = engine.evaluate(model, DataLoader(held_out, 4), args)
    scheduler.step(loss)
    if loss < best_loss:
        best_loss = loss
        torch.save(model.state_dict(), best)
    print(f"epoch {epoch}: held-out loss {loss:.6f}")
model.load_state_dict(torch.load(best))
options.show(model.state_dict().values())
