"""Two cells that train a model each, and send on the same resource elements, so that each disturbs the other.

The first half of the clients belongs to AP 0, and the second to AP 1. Each AP has one antenna. The run's own model
is the first cell's, and both are tested in each round.

Try: otafl sweep two_cells.yaml
"""

import numpy as np

import otafl_hw as ota


def play(round: ota.Round) -> None:
    """A round of both tasks, whose two sums share a burst."""
    cells = np.array_split(np.arange(len(round.sizes)), 2)
    models = round.state.setdefault("models", round.model.repeat(2, 1))
    copies = [round.broadcast(model, clients=cell) for model, cell in zip(models, cells, strict=True)]
    models += round.aggregate(round.train(*copies), groups=cells, aps=[[0], [1]]).estimate
    round.model = models[0]
    round.log(worse_loss=max(round.evaluate(model).loss for model in models))


class Inversion(ota.Scheme):
    """Clients invert their channels to their own AP. With `balance`, one cell backs off until both have one NMSE."""

    sounds = separates = True

    def __init__(self, balance: bool = True) -> None:
        self.balance = balance

    def launch(self, transfer: ota.Transfer) -> list[ota.Transmission]:
        channel, noise_mw = transfer.sound()  # [subbands, clients, aps]
        if transfer.groups is None or channel.shape[2] != len(transfer.groups):
            raise ota.InputError("Inversion needs `groups`, and one AP with one antenna for each")
        members = transfer.groups.weights > 0  # [cells, clients]
        cell = members.argmax(0)
        precoder = transfer.weights / channel[:, np.arange(len(cell)), cell]
        arriving = (abs(channel * precoder[..., None]) ** 2).mean(0) * transfer.energy[:, None]
        heard = members @ arriving  # [cells, aps], as for updates that are independent
        powers = limits = np.array([transfer.headroom(precoder * own) ** 2 for own in members])
        for _ in range(50 if self.balance else 0):
            nmse = (powers @ heard + noise_mw) / (powers * heard.diagonal()) - 1
            powers = powers * np.sqrt(nmse)
            powers /= (powers / limits).max()
        transfer.memo["amplitudes"] = amplitudes = np.sqrt(powers)
        return [transfer.transmit(precoder * amplitudes[cell])]

    def combine(self, transfer: ota.Transfer, sent: ota.Transmission) -> ota.Outcome:
        """It runs once for each cell, which is `transfer.group`."""
        received = transfer.gather(sent, lambda chunk: chunk.received[:, transfer.group])
        return ota.Outcome(received / transfer.memo["amplitudes"][transfer.group])
