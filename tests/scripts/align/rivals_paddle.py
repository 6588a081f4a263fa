import copy

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

rng = np.random.default_rng(5)
paddle.seed(5)
encoder = nn.Linear(5, 6)
decoder = nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 5))
critic = nn.Sequential(nn.Linear(5, 7), nn.LeakyReLU(0.2), nn.Linear(7, 1))
teacher = copy.deepcopy(critic)
making = paddle.optimizer.Adam(1e-2, 0.5, parameters=[*encoder.parameters(), *decoder.parameters()])
judging = paddle.optimizer.Adam(1e-2, 0.5, parameters=critic.parameters())
for _ in range(3):
    real = paddle.to_tensor(rng.normal(size=(10, 5)), "float32")
    mean, log_variance = paddle.split(encoder(real), 2, 1)
    code = mean + paddle.randn(mean.shape) * paddle.exp(log_variance / 2)
    fake = decoder(code)
    with paddle.no_grad():
        aim = teacher(real) + 1
    on_real = F.mse_loss(critic(real), aim)
    on_fake = F.softplus(critic(fake.detach())).mean()
    judging.clear_grad()
    (on_real + on_fake).backward()
    judging.step()
    divergence = 0.5 * paddle.sum(mean.square() + log_variance.exp() - log_variance - 1, axis=1).mean()
    loss = F.softplus(-critic(fake)).mean() + F.l1_loss(fake, real) + 0.1 * divergence
    making.clear_grad()
    loss.backward()
    making.step()
    for slow, fast in zip(teacher.parameters(), critic.parameters(), strict=True):
        slow.set_value(0.9 * slow + 0.1 * fast)
