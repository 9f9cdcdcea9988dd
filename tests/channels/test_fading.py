"""Rayleigh block fading: against Sionna's flat-fading channel, and from round to round."""

import pytest
import torch

from phy.streams import complex_normal, stream
from sim_backend.fading import Fading
from sim_backend.rayleigh import RayleighPhy
from sim_backend.seeding import channel
from tests.channels.bench import scene


@pytest.mark.parametrize("elements", [1, 4, 300])
def test_a_blocks_channel_acts_on_each_of_its_elements_as_in_sionna(elements):
    rng = stream(0, "test")
    gains = torch.from_numpy(complex_normal(rng, 3, 4, 4))
    symbols = torch.from_numpy(complex_normal(rng, 3, elements, 4))
    wanted = channel.ApplyFlatFadingChannel(precision="single", device="cpu")(symbols, gains[:, None]).mT
    torch.testing.assert_close(Fading(scene()).propagate(gains, symbols), wanted)


@pytest.mark.parametrize("static", [False, True])
def test_only_a_static_channel_is_the_same_in_each_round(static):
    phy, drawn = RayleighPhy(scene(model="rayleigh", static=static), 52), []
    for index in (1, 2):
        phy.start_round(index)
        drawn.append(phy.true_uplink(52, 1))
    assert torch.equal(*drawn) == static
