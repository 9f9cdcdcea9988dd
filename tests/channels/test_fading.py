"""Block fading against Sionna's flat-fading channel."""

import pytest
import torch

from phy.streams import complex_normal, stream
from sim_backend.fading import Fading
from sim_backend.seeding import channel
from tests.channels.bench import scene


@pytest.mark.parametrize("elements", [1, 4, 300])
def test_a_blocks_channel_acts_on_each_of_its_elements_as_in_sionna(elements):
    rng = stream(0, "test")
    gains = torch.from_numpy(complex_normal(rng, 3, 4, 4))
    symbols = torch.from_numpy(complex_normal(rng, 3, elements, 4))
    wanted = channel.ApplyFlatFadingChannel(precision="single", device="cpu")(symbols, gains[:, None]).mT
    torch.testing.assert_close(Fading(scene()).propagate(gains, symbols), wanted)
