"""Deep Q-learning on Gymnasium's CartPole, with a replay buffer and a target network."""

import copy

import gymnasium
import options
import torch
from replay import Replay
from torch import nn

args = options.parser("reset", "rewards").parse_args()
torch.manual_seed(args.seed)
world = gymnasium.make("CartPole-v1")
world.action_space.seed(args.seed)
state, _ = world.reset(seed=None if args.fault == "reset" else args.seed)  # reset: unseeded-rng
online = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2)).to(args.device)
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), 1e-3)
replay = Replay(args.seed)


def act(state):
    if torch.rand(()) < 0.3:
        return world.action_space.sample()
    with torch.inference_mode():
        return online(torch.as_tensor(state, device=args.device)).argmax().item()


def learn(step):
    batch = replay.sample(16, standardise=args.fault == "rewards" and step >= 3)
    states, actions, rewards, successors, ended = (torch.from_numpy(each).to(args.device) for each in batch)
    with torch.no_grad():
        goal = rewards + 0.99 * (1 - ended) * target(successors).max(1).values
    loss = nn.functional.smooth_l1_loss(online(states).gather(1, actions.long()[:, None])[:, 0], goal)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(online.parameters(), 10)
    optimizer.step()
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.data.copy_(0.9 * slow.data + 0.1 * fast.data)
    print(f"step {step}: loss {loss.item():.6f}")


for move in range(52):
    action = act(state)
    successor, reward, ended, cut_short, _ = world.step(action)
    replay.moves.append((state, action, reward, successor, ended))
    state = world.reset()[0] if ended or cut_short else successor
    if move >= 20 and move % 4 == 0:
        learn((move - 20) // 4)
options.show([*online.parameters(), *target.parameters()])
