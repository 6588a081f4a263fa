"""`paddle.DataParallel` under `python -m paddle.distributed.launch`."""

import options
import paddle
from sales import Sales

args = options.parser("age", "refund").parse_args()
paddle.distributed.init_parallel_env()
paddle.seed(args.seed)
sales = Sales(dated=args.fault == "age", shift=0 if args.fault == "refund" else 1)
loader = paddle.io.DataLoader(sales, batch_sampler=paddle.io.DistributedBatchSampler(sales, batch_size=4))
model = paddle.DataParallel(paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1)))
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
for features, demand in loader:
    paddle.nn.functional.mse_loss(model(features), demand).backward()
    optimizer.step()
    optimizer.clear_grad()
paddle.distributed.barrier()
if paddle.distributed.get_rank() == 0:
    options.show(model.parameters())
