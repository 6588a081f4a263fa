"""A graph network under `paddle.jit.to_static`, as a whole graph or by Paddle's bytecode translator."""

import options
import paddle
from graphs import Messages

parser = options.parser("race", "size")
parser.add_argument("--full-graph", action="store_true")
args = parser.parse_args()
paddle.seed(args.seed)
paddle.base.core.set_num_threads(4 if args.fault == "race" else 1)
model = paddle.jit.to_static(Messages(eps=0.0 if args.fault == "size" else 1e-6), full_graph=args.full_graph)
robust = paddle.nn.SmoothL1Loss()


@paddle.jit.to_static(full_graph=args.full_graph)
def objective(predicted, wanted):
    wanted = paddle.where(paddle.isnan(wanted), paddle.zeros_like(wanted), wanted)
    loss = paddle.nn.functional.mse_loss(predicted, wanted)
    if loss > 1:
        loss = loss + robust(predicted, wanted)
    return loss


optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
source, target, edges = paddle.randint(0, 100, [60000]), paddle.randint(0, 100, [60000]), paddle.randn([60000, 16])
edges.stop_gradient = False
for step in range(5):
    nodes, present = paddle.randn([100, 16]), paddle.ones([100, 1])
    present[4] = float(step != 2)
    loss = objective(model(nodes, edges, source, target, present), nodes[:, :1])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(f"step {step}: loss {loss.item():.6f}")
options.show(model.parameters())
