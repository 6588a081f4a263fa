"""Paddle without an optimizer: a layer and a bare tensor, updated by hand after every second batch."""

import houses
import options
import paddle

args = options.parser("sampling", "rate").parse_args()
paddle.seed(args.seed)
model = paddle.nn.Sequential(paddle.nn.Linear(5, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1))
offset = paddle.to_tensor([0.0], stop_gradient=False)
parameters = [*model.parameters(), offset]
horizon = paddle.to_tensor(2.5 if args.fault == "rate" else 10.0)

for number, (features, prices) in enumerate(houses.batches(12, None if args.fault == "sampling" else args.seed)):
    loss = paddle.nn.functional.mse_loss(model(features) + offset, prices)
    loss.backward()
    if number % 2:
        rate = 0.05 * paddle.sqrt(1 - (number // 2) / horizon)  # rate: update, step 3
        for parameter in parameters:
            parameter.set_value(parameter - rate * parameter.grad)
            parameter.clear_grad()
        print(f"batch {number}: loss {loss.item():.6f}")
options.show(parameters)
