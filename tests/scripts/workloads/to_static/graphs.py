import paddle


class Messages(paddle.nn.Layer):
    def __init__(self, eps):
        super().__init__()
        self.encode, self.decode, self.eps = paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 1), eps
        self.dropout = paddle.nn.Dropout(0.1)

    def forward(self, nodes, edges, source, target, present):
        hidden = self.dropout(self.encode(nodes))
        pooled = paddle.geometric.send_ue_recv(hidden, edges, source, target)  # race: nondeterministic-kernel
        pooled = pooled / 600 * present
        size = paddle.sqrt(pooled.square().sum(1, keepdim=True) + self.eps)  # size: backward, step 2
        return self.decode(pooled) + size
