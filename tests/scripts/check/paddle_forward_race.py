"""A Paddle kernel that races in the forward pass."""

import paddle

paddle.seed(0)
paddle.base.core.set_num_threads(4)
source, target = paddle.randint(0, 100, [60000]), paddle.randint(0, 100, [60000])
nodes, edges = paddle.randn([100, 16]), paddle.randn([60000, 16])
edges.stop_gradient = False
model = paddle.nn.Linear(16, 16)
optimizer = paddle.optimizer.SGD(1e-5, parameters=model.parameters())
for _ in range(4):
    pooled = paddle.geometric.send_ue_recv(model(nodes), edges, source, target)  # cause: nondeterministic-kernel
    pooled.square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
print("final", model.weight.numpy().tobytes().hex())
