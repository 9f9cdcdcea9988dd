"""Gradients through a link, the bare channel, steering, and each AP's own output."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from phy.units import ratio_db
from tests.link.support import bench, small, updates
from tests.runs.test_own_round import Dimmer

WORLDS = [{}, {"channel.model": "taps"}, {"channel.model": "tdl"}]


def test_gradients_pass_by_the_clients_actual_weights():
    rows = updates(6).requires_grad_()
    with ota.open_link(small({"uplink.scheme": "truncated-inversion"})) as link:
        result = link.aggregate(rows, [1, 1, 2, 2, 4, 0])
    result.estimate.sum().backward()
    assert rows.grad[:, 0].tolist() == pytest.approx(result.weights.tolist(), abs=1e-6)
    assert result.weights.tolist() != pytest.approx([0.1, 0.1, 0.2, 0.2, 0.4, 0], abs=1e-4)


@pytest.mark.parametrize("world", WORLDS)
def test_the_bare_channel_passes_gradcheck(world):
    air = ota.open_channel(small({"network.clients": 2, "network.aps": 1}, world))
    x = torch.randn(2, 5, dtype=torch.complex128, requires_grad=True)
    level = air.channel(1).abs().mean()
    assert torch.autograd.gradcheck(lambda x: air(x, 1) / level, x)


class Listening(ota.Scheme):
    """Keeps what was radiated, and what the antennas received."""

    def combine(self, transfer, sent):
        self.y, self.x = (
            transfer.gather(sent, lambda chunk: chunk.received),
            transfer.scale * transfer.symbols,
        )
        return ota.Outcome(transfer.tensor(transfer.weights) @ transfer.symbols)


@pytest.mark.parametrize("world", WORLDS)
def test_the_bare_channel_gives_what_the_link_receives_but_for_the_noise(world):
    config, scheme = small({"uplink.power_dbm": 30, "seed": 3}, world), Listening()
    air = ota.open_channel(config)
    with ota.open_link(config, scheme=scheme) as link:
        link.start_round(2)
        link.aggregate(updates(6))
    y = air(scheme.x, 2)
    assert ratio_db(float((y - scheme.y).abs().square().mean()), 2 * air.noise_mw) == pytest.approx(
        0, abs=0.5
    )
    assert float(y.abs().square().mean()) > 100 * air.noise_mw


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform", "usrp"])
def test_a_steer_keeps_the_fading_and_drops_the_sounding(backend):
    with ota.open_link(bench({"backend": backend}), channel=Dimmer()) as link:
        before, _ = link.sound()
        link.steer(level=0.5)
        after, _ = link.sound()
        steered = link.aggregate(updates(4)).metrics
    assert np.mean(abs(after) ** 2) / np.mean(abs(before) ** 2) == pytest.approx(0.25, rel=0.05)
    assert backend != "sionna" or np.allclose(after, before / 2, atol=0.1 * abs(before).mean())
    assert steered["uplink_nmse_db"] < -10


def test_a_sounding_is_h_in_y_equals_h_x():
    config = small({"channel.model": "taps", "uplink.csi": "perfect", "channel.delay_spread_s": 1e-12})
    with ota.open_link(config) as link:
        sounded, _ = link.sound()
    h = ota.open_channel(config).channel(1)[0].numpy()
    assert np.allclose(sounded[0].T, h, atol=0.01 * abs(h).mean())


@pytest.mark.parametrize("receiver", ["Mrc", "PaperMrc", "LocalMmse", "Mmse", "Aligned"])
@pytest.mark.parametrize("world", WORLDS[:2])
def test_each_receiver_adds_up_what_the_fronthaul_gives(receiver, world):
    class Noisy(getattr(ota.schemes, receiver)):
        def fronthaul(self, transfer, outputs):
            assert len(outputs) == 8
            noise = torch.randn(
                outputs.shape, dtype=outputs.dtype, generator=torch.Generator().manual_seed(0)
            )
            return outputs + noise

    rows = torch.randn(6, 8000, generator=torch.Generator().manual_seed(1))
    with ota.open_link(small(world), scheme=Noisy()) as link:
        result = link.aggregate(rows)
    error = float((result.estimate - result.target).square().sum())
    assert ratio_db(error, 8 * 4000) == pytest.approx(0, abs=0.5)
    assert ratio_db(error, result.predicted_error) == pytest.approx(0, abs=0.5)


def test_the_shortcut_does_not_bypass_a_subclass_that_changes_what_is_received():
    class Doubling(ota.schemes.Mrc):
        def combine(self, transfer, sent):
            gather = transfer.gather
            transfer.gather = lambda sent, receiver: 2 * gather(sent, receiver)
            return super().combine(transfer, sent)

    config = small({"channel.coherence_tones": 1, "channel.coherence_symbols": 1})
    with ota.open_link(config, scheme=Doubling()) as link:
        result = link.aggregate(updates(6))
    assert float(result.estimate @ result.target / result.target.square().sum()) == pytest.approx(2, abs=0.1)
