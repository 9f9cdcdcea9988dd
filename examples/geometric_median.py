"""Hostile clients against the mean, and against the geometric median, which takes several sums a round.

Try: python geometric_median.py
"""

import torch

import otafl_hw as ota


class Hostile(ota.Algorithm):
    """The first `count` clients send their updates reversed and magnified. In all else they follow the protocol."""

    def __init__(self, count: int = 4, factor: float = 5) -> None:
        self.count, self.factor = count, factor

    def send(self, update, client):
        return {"update": -self.factor * update if client.index < self.count else update}


class GeometricMedian(ota.Codec):
    """Weiszfeld's steps from z = 0: z += sum c (x - z) / sum c, where c = 1 / |x - z|.

    Each is one sum, of a unit vector with c behind it, and each but the last is followed by a broadcast of z.
    """

    def __init__(self, steps: int = 4, unit: float = 0.1) -> None:
        """unit: c goes on air times this. A fraction of an update's norm keeps it over the noise, at little power."""
        self.steps, self.unit = steps, unit

    def encode(self, update, client):
        client.state["update"] = update
        return self.answer(torch.zeros_like(update), client)

    def answer(self, reply, client):
        offset = client.state["update"] - reply
        return torch.cat([offset, offset.new_tensor([self.unit])]) / offset.norm().clamp(min=1e-4)

    def reply(self, mean, server):
        server.state["z"] = server.state.get("z", 0) + self.unit * mean[:-1] / mean[-1]
        return server.state["z"] if server.stage + 1 < self.steps else None

    def decode(self, mean, server):
        return server.state.pop("z")


if __name__ == "__main__":
    config = ota.load_config("demo", {"training.rounds": 15})
    for name, codecs in (("mean", []), ("geometric median", [GeometricMedian()])):
        run = ota.run(config, algorithm=Hostile(), codecs=codecs, report=False)
        print(f"{name}: {run.metrics[-1]['test_accuracy']:.1%} after {len(run.metrics)} rounds, {run.status}")
