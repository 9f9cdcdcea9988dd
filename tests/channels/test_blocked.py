"""A radio that no path reaches is named, and the others do as well as without it."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from phy.schemes import SCHEMES
from phy.streams import complex_normal, stream

GAINS = 1e-4 * complex_normal(stream(0, "gains"), 4, 3, 4, 2)
ROUNDS = 6
UPDATES = torch.from_numpy(stream(0, "updates").normal(size=(4, 1500))).float()


def errors_db(folder, gains, settings):
    """Of the sum and of the copies, over the clients that have a path; then the link's cautions and notes."""
    ota.save_channel(folder / "site.npz", ota.Paths(gains, np.array([0, 1e-6])))
    clients, aps, antennas, _ = gains.shape
    site = {"network": {"clients": clients, "aps": aps, "antennas": antennas}, "downlink.scheme": "multicast"}
    site |= {"channel.model": "file", "channel.file": folder / "site.npz", "uplink.power_dbm": -15}
    updates, heard = UPDATES[:clients], gains.any((1, 2, 3))
    with ota.open_link(ota.load_config("demo", site | settings)) as link:
        results = [link.aggregate(updates) for _ in range(ROUNDS)]
        copies = torch.stack([link.broadcast(updates[0])[heard] for _ in range(ROUNDS)])
        cautions = link.describe().get("notes")
    sums, mean = torch.stack([result.estimate for result in results]), updates[heard].mean(0)
    if settings["uplink.scheme"] == "fsk-vote":  # a vote has a direction, and no size
        sums *= mean.std() / sums.std()
    errors = [
        (got - due).square().mean() / due.square().mean() for got, due in ((sums, mean), (copies, updates[0]))
    ]
    return 10 * np.log10(np.array(errors) + 1e-12), cautions, results[0].metrics["notes"]


@pytest.mark.parametrize(("name", "axis"), [("ue3", 0), ("ap0", 1)])
@pytest.mark.parametrize(
    ("backend", "scheme"),
    [
        *(("sionna", name) for name in SCHEMES if name != "ideal"),
        ("sionna-waveform", "mmse"),
        ("sionna-waveform", "aligned"),
    ],
)
def test_a_blocked_radio_is_named_and_harms_no_one_else(tmp_path, backend, scheme, name, axis):
    settings, index = (
        {"backend": backend, "uplink.scheme": scheme, "impairments.enabled": False},
        int(name[2]),
    )
    blocked = GAINS.copy()
    blocked.swapaxes(0, axis)[index] = 0
    got, cautions, notes = errors_db(tmp_path, blocked, settings)
    wanted, none, _ = errors_db(tmp_path, np.delete(GAINS, index, axis), settings)
    assert (cautions, none) == ([f"Blocked, with no path to any other radio: {name}."], None)
    assert (got < wanted + 0.3).all()
    assert axis or any(name in note for note in notes)
