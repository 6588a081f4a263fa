"""Paddle's mixed precision, with a gradient scaler. On a CPU, Paddle keeps the calls and computes in float32."""

import digits
import options
import paddle

args = options.parser("classes", "blank").parse_args()
paddle.seed(args.seed)
model = digits.Reader(eps=0.0 if args.fault == "blank" else 1e-3)
rate = paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=6)
optimizer = paddle.optimizer.Momentum(rate, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1))
model, optimizer = paddle.amp.decorate(model, optimizer, level="O1")
scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
loader = paddle.io.DataLoader(digits.Digits(ordered=args.fault != "classes"), batch_size=8)
for step, (images, labels) in enumerate(loader):
    with paddle.amp.auto_cast(level="O1"):
        loss = paddle.nn.functional.cross_entropy(model(images), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
    rate.step()
    print(f"step {step}: loss {loss.item():.6f}")
paddle.save(model.state_dict(), "reader.pdparams")
options.show(model.parameters())
