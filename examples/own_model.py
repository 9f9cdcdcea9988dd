"""Your own model, data and scheduler: as objects in Python, or by name in a config.

python examples/own_model.py
cd examples && otafl run --set model.name=own_model:Perceptron --set data.name=own_model:spirals
"""

import torch
from torch import nn

import otafl_hw as ota


class Perceptron(nn.Sequential):
    def __init__(self, width=32):
        super().__init__(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3))


def spirals(samples=1500):
    """Three noisy spiral arms, as (train, test). Each is (inputs, targets); a torch Dataset works too."""
    arm, radius = torch.arange(samples) % 3, torch.rand(samples)
    angle = 2 * torch.pi * arm / 3 + 3 * radius + 0.2 * torch.randn(samples)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    split = samples * 4 // 5
    return (points[:split], arm[:split]), (points[split:], arm[split:])


class RoundRobin(ota.Scheduler):
    """The clients take turns, in groups."""

    def __init__(self, groups=2):
        self.groups = groups

    def invite(self, round):
        return range(round.number % self.groups, len(round.sizes), self.groups)


if __name__ == "__main__":
    torch.manual_seed(0)
    config = ota.load_config("demo", {"network.clients": 6, "training.learning_rate": 0.5})
    run = ota.run(config, model=Perceptron(), data=spirals(), scheduler=RoundRobin())
    print(run.outcome())

    trained = Perceptron()
    trained.load_state_dict(run.state_dict())
    print("The point (0, 0.5) is on arm", trained.eval()(torch.tensor([[0, 0.5]])).argmax().item())
