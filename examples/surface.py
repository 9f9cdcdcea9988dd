"""A reconfigurable intelligent surface, whose phases are designed together with the beam and the choice of clients.

The scheduler learns each element's path from elements + 1 soundings, which are billed, and then steers the surface.
The scheme `aligned` sounds once more, and finds the same problem's beam for the phases and clients that were chosen.

Try: otafl sweep surface.yaml
"""

import numpy as np
import torch

import otafl_hw as ota


class Surface:
    """A flat channel: a direct path, and one by each element, `element_db` weaker. Each hop has a random phase."""

    def __init__(self, elements: int = 16, element_db: float = -6) -> None:
        self.elements, self.amplitude = elements, 10 ** (element_db / 20)
        self.state = {"phases": np.ones(elements, complex)}  # `state` is saved with the run

    def steer(self, phases: np.ndarray) -> None:
        self.state["phases"] = phases

    def mean_gain(self, scene, direction):
        return scene.layout.gain * (1 + self.elements * self.amplitude**2)

    def draw(self, scene, direction, index, rng):
        clients, aps, antennas = scene.network.clients, scene.network.aps, scene.network.antennas
        shapes = (clients, aps, antennas), (clients, self.elements), (self.elements, aps, antennas)
        direct, inward, onward = (np.exp(2j * np.pi * rng.random(shape)) for shape in shapes)
        reflected = self.amplitude * np.einsum("kn,n,nla->kla", inward, self.state["phases"], onward)
        gains = np.sqrt(scene.layout.gain[..., None]) * (direct + reflected)
        return ota.Paths(gains[..., None], delays_s=np.zeros(1))


class JointDesign(ota.Scheduler):
    """Steers a surface of `elements`, and invites the `participants` clients whose sum then has the least noise."""

    def __init__(self, elements: int = 16, participants: int = 4) -> None:
        self.elements, self.participants = elements, participants

    def invite(self, round):
        soundings = []
        for pattern in np.fft.fft(np.eye(self.elements + 1)):  # each begins with 1, for the direct path
            round.steer(phases=pattern[1:])
            soundings.append(round.channel)
        phases, chosen = design(torch.from_numpy(np.fft.ifft(soundings, axis=0)), self.participants)
        round.steer(phases=phases)
        return chosen


def design(paths: torch.Tensor, participants: int, steps: int = 150) -> tuple[np.ndarray, np.ndarray]:
    """The phases and clients that maximise the weakest chosen client's gain |w^H h|^2, under the best beam w.

    paths: [1 + elements, subbands, clients, antennas], with the direct one first.
    """
    angles = torch.zeros(len(paths) - 1, dtype=torch.float64, requires_grad=True)
    beam = torch.ones_like(paths[0, :, :1], requires_grad=True)
    optimizer = torch.optim.Adam([angles, beam], lr=0.1)
    for _ in range(steps):
        channel = paths[0] + torch.tensordot(torch.exp(1j * angles), paths[1:], dims=1)
        gains = torch.linalg.vecdot(beam, channel).abs() ** 2 / beam.norm(dim=2) ** 2
        chosen = gains.mean(0).topk(participants)
        optimizer.zero_grad()
        (-chosen.values.min().log()).backward()
        optimizer.step()
    return np.exp(1j * angles.detach().numpy()), chosen.indices.numpy()
