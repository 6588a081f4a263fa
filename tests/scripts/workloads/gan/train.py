"""A Wasserstein GAN: two optimizers, a gradient penalty, clipped weights and a moving average."""

import copy

import nets
import options
import torch

args = options.parser("noise", "race", "penalty").parse_args()
torch.manual_seed(args.seed)
noise = torch.Generator().manual_seed(args.seed)
if args.fault == "noise":
    noise.seed()  # noise: unseeded-rng
if args.fault == "race":
    torch.set_num_threads(4)

generator, critic = nets.generator(args.fault == "race").to(args.device), nets.critic().to(args.device)
critic(generator(torch.ones(2, 4, device=args.device))).sum().backward()  # do the shapes fit?
generator.apply(nets.initialise)
average = copy.deepcopy(generator).requires_grad_(False)
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.RMSprop(critic.parameters(), 1e-3)

for turn in range(4):
    angle = torch.rand(16, device=args.device) * 6.28
    real = torch.stack([angle.cos(), angle.sin()], 1)
    fake = generator(torch.randn(16, 4, generator=noise).to(args.device))
    keep = torch.ones(16, 1, device=args.device)
    keep[3] = float(turn != 2)
    penalty = nets.gradient_penalty(critic, real, fake.detach(), keep, 0 if args.fault == "penalty" else 1e-12)
    critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    for parameter in critic.parameters():
        parameter.data.clamp_(-0.5, 0.5)

    generator_loss = -critic(fake).mean()
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    with torch.no_grad():
        for mean, parameter in zip(average.parameters(), generator.parameters(), strict=True):
            mean.lerp_(parameter, 0.1)
    print(f"turn {turn}: critic {critic_loss.item():.6f}, generator {generator_loss.item():.6f}")
options.show([*average.parameters(), *critic.parameters()])
