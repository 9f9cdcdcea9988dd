"""The digital uplink: its rates against closed forms, its quantiser, and its bill for sparse vectors."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import gamma

import otafl_hw as ota
from phy.schemes.digital.access import Demand, in_groups, on_subcarriers
from phy.schemes.digital.quantiser import describe, quantise
from phy.schemes.digital.sounding import sound
from phy.units import from_db, to_db
from tests.link.support import small, updates
from tests.link.test_baselines import fixed_channel, gaussian, one_antenna

VALUES = 4000
MESSAGE = 32 + 4 * VALUES
"""A client's bits: its scale, and four a value."""


def digital(access="best", **options):
    return {"uplink.scheme": "digital", "uplink.options": {"bits": 4, "access": access} | options}


def bill(config, sent=None):
    """A sum's metrics, with the resource elements that its bits took as `data`."""
    with ota.open_link(config) as link:
        metrics = link.aggregate(gaussian(config.network.clients, VALUES) if sent is None else sent).metrics
    share = 1 - metrics["pilot_airtime_s"] / metrics["airtime_s"]
    return metrics | {"data": share * metrics["airtime_s"] / config.ofdm.symbol_s * config.ofdm.tones}


def measured_snr(config):
    """The SNR of a client of amplitude 1 in a `fixed_channel`, by the noise that the sounding's blanks show."""
    with ota.open_link(config) as link:
        _, noise_mw, limit_mw = link.start_round(1).sound(gaussian(VALUES))
    return 1e-12 * limit_mw / noise_mw


def rayleigh(clients, antennas, snr_db, settings):
    wide = {"network.antennas": antennas, "network.angular_spread_deg": None, "ofdm.tones": 2000}
    return one_antenna(clients, snr_db, wide | settings)


def ergodic(snr, diversity):
    """The mean of log2(1 + snr g), where g is the sum of so many unit exponentials."""
    return gamma(diversity).expect(lambda gain: np.log2(1 + snr * gain))


@pytest.mark.parametrize(
    ("access", "antennas", "snr_db", "streams", "rate"),
    [
        ("turns", 1, 10, 1, ergodic(10, 1)),
        ("turns", 4, 0, 1, ergodic(1, 4)),
        ("subcarriers", 1, 0, 1, ergodic(4, 1)),
        ("spatial", 8, 30, 4, ergodic(1000, 8 - 4 + 1)),  # at this SNR, MMSE is zero forcing
    ],
)
def test_each_access_has_its_ergodic_rate(access, antennas, snr_db, streams, rate):
    data = bill(rayleigh(4, antennas, snr_db, digital(access)))["data"]
    assert data == pytest.approx(4 * MESSAGE / (streams * rate), rel=0.02)


def test_turns_take_each_clients_own_time_less_the_gap(tmp_path):
    config = fixed_channel(tmp_path, [1, 0.1, 2], 20, digital("turns", gap_db=3))
    figures, snr = bill(config), np.array([1, 0.1, 2]) ** 2 * measured_snr(config) / from_db(3)
    assert figures["data"] == pytest.approx((MESSAGE / np.log2(1 + snr)).sum(), rel=1e-3)


def test_subcarriers_are_shared_out_so_that_all_finish_together(tmp_path):
    config = fixed_channel(tmp_path, [1, 0.3], 10, digital("subcarriers"))
    figures, snr = bill(config), measured_snr(config)

    def spare(share):
        return share * np.log2(1 + snr / share) - (1 - share) * np.log2(1 + 0.09 * snr / (1 - share))

    share = brentq(spare, 0.01, 0.99)
    assert figures["data"] == pytest.approx(MESSAGE / (share * np.log2(1 + snr / share)), rel=1e-3)


def test_at_once_on_one_antenna_the_strong_client_comes_down_to_the_weak_ones_level(tmp_path):
    config = fixed_channel(tmp_path, [1, 2], -15, digital("spatial"))
    figures, snr = bill(config), measured_snr(config)
    assert figures["data"] == pytest.approx(MESSAGE / np.log2(1 + snr / (1 + snr)), rel=1e-3)
    assert figures["client_power_mw"][1] == pytest.approx(figures["client_power_mw"][0] / 4, rel=1e-2)
    data_mj = sum(figures["client_power_mw"]) * figures["data"] / 52 * config.ofdm.symbol_s
    assert figures["energy_mj"] - figures["pilot_energy_mj"] == pytest.approx(data_mj, rel=1e-2)


@pytest.mark.parametrize(("clients", "boost"), [(2, 2), (16, 4)])
def test_power_is_gathered_on_one_subcarrier_at_most_and_raises_what_the_estimate_misses(clients, boost):
    demand = Demand(np.full(clients, 100), np.ones((1, 1, clients)), np.full((1, clients), 0.5), 4, 1)
    (slot,) = on_subcarriers(demand)
    assert slot.symbols == pytest.approx(clients * 100 / (4 * np.log2(1 + boost / (1 + 0.5 * boost))))


def test_the_slowest_client_sets_a_groups_time():
    """Power control does not quite even out the times in a fading channel."""
    channel = np.random.default_rng(0).standard_normal((4, 3, 6)).view(complex) * [1, 3, 30]
    (slot,) = in_groups(Demand(np.array([100, 300, 50]), channel, np.zeros((3, 3)), 4, 1), 3)
    arriving = channel * np.sqrt(slot.power[np.argsort(slot.members)])
    errors = np.linalg.inv(np.eye(3) + arriving.conj().mT @ arriving).diagonal(0, 1, 2).real
    times = [100, 300, 50] / (4 * -np.log2(errors).mean(0))
    assert slot.symbols == pytest.approx(times.max()) and times.mean() < 0.9999 * times.max()


def test_pilots_are_billed_for_each_coherence_block_and_the_side_channel_for_each_client():
    def figures(symbols):
        return bill(rayleigh(1, 1, 10, digital() | {"ofdm.tones": 52, "channel.coherence_symbols": symbols}))

    once, often = figures(None), figures(10)
    blocks = math.ceil(often["data"] / 52 / 10)
    assert often["pilot_airtime_s"] / once["pilot_airtime_s"] == pytest.approx(blocks, rel=0.1)
    assert once["side_channel_bytes"] == 12


def test_the_estimates_error_counts_as_noise():
    """Two pilots at a quarter of the data's power leave the share 1 / (1 + snr / 2) of the channel unknown."""
    weak = {"uplink.csi": "mmse", "uplink.pilot_boost_db": to_db(0.25)}
    missed = 1 / (1 + 10 / 2)
    wanted = 2 * MESSAGE / ergodic(10 * (1 - missed) / (1 + 10 * missed), 1)
    assert bill(rayleigh(2, 1, 10, digital("turns") | weak))["data"] == pytest.approx(wanted, rel=0.03)


@pytest.mark.parametrize(("antennas", "snr_db", "winner"), [(1, 0, "subcarriers"), (8, 20, "spatial")])
def test_the_default_is_the_quickest_access(antennas, snr_db, winner):
    symbols = {
        access: bill(rayleigh(6, antennas, snr_db, digital(access) | {"ofdm.tones": 52}))["uplink_symbols"]
        for access in ("turns", "subcarriers", "spatial", ota.schemes.Digital().access)
    }
    assert symbols["best"] == symbols[winner] == min(symbols.values()) < 0.7 * symbols["turns"]


def test_more_clients_than_a_frame_has_pilots_are_sounded_in_groups():
    crowd = {
        "network.clients": 520,
        "network.aps": 1,
        "network.client_gain_db": [-70, -70],
        "channel.model": "taps",
    }
    figures = bill(small(crowd, digital("subcarriers")), gaussian(520, 100))
    assert len(figures["participants"]) == 520 and figures["uplink_nmse_db"] < -15


def test_motion_ages_the_estimate_as_clarke_says_and_costs_symbols():
    def moving(speed_m_s, scheme=None):
        settings = {
            "backend": "sionna",
            "network.antennas": 16,
            "channel.snr_db": 50,
            "downlink.scheme": "ideal",
        }
        return ota.load_config("virtual-lab", settings | {"channel.speed_m_s": speed_m_s} | (scheme or {}))

    class Watching(ota.schemes.Digital):
        def send(self, transfer):
            sounding = sound(transfer)
            band, missed = next(sounding.by_band(transfer))
            aged = (missed - sounding.missed).sum() / (abs(sounding.channel) ** 2).mean(0).sum()
            transfer.log(rate=3 * (aged - band.distortion) / band.max_symbols**2)
            return super().send(transfer)

    with ota.open_link(moving(5), scheme=Watching()) as link:
        rate = link.aggregate(updates(4)).metrics["rate"]
    assert rate == pytest.approx((2 * np.pi * 5 * 915e6 / 299_792_458 * 80e-6) ** 2 / 2, rel=0.3)
    still, slow, fast = (bill(moving(speed, digital()))["uplink_symbols"] for speed in (0, 3, 30))
    assert 1.1 * still < slow < fast / 1.1


@pytest.mark.parametrize(("bits", "least_error"), [(1, 0.3634), (2, 0.1175), (4, 0.009497), (8, 4.1e-5)])
def test_the_quantiser_is_near_the_best_unbiased_one(bits, least_error):
    """least_error: Lloyd and Max's, for Gaussian values. Without bias it is D / (1 - D)."""
    rng = np.random.default_rng(0)
    values = rng.standard_t(2.5, 50_000)
    copies = np.array([quantise(values, bits, rng) for _ in range(8)])
    error = ((copies - values) ** 2).mean()
    assert -0.2 < to_db(error / (values**2).mean() / (least_error / (1 - least_error))) < 0.5
    assert ((copies.mean(0) - values) ** 2).mean() == pytest.approx(error / 8, rel=0.05)


def test_two_bits_leave_under_minus_8_db_of_a_real_update(tmp_path):
    config = ota.load_config("demo", digital(bits=2) | {"network.clients": 1, "training.rounds": 3})
    assert all(
        -9.3 < level < -8
        for level in ota.run(config, tmp_path / "run", report=False).column("uplink_nmse_db")
    )


@pytest.mark.parametrize(("signs", "bits"), [(False, 4), (True, 1)])
def test_top_k_is_billed_for_its_values_and_their_places(tmp_path, signs, bits):
    codecs = {"uplink.codecs": [{"name": "top-k", "options": {"keep": 0.02, "signs": signs}}]}
    config = fixed_channel(tmp_path, [1], 20, digital("turns") | codecs)
    figures = bill(config)
    wanted = 32 + 80 * bits + math.log2(math.comb(VALUES, 80))
    assert figures["data"] * np.log2(1 + measured_snr(config)) == pytest.approx(wanted, rel=1e-3)
    assert (figures["uplink_nmse_db"] < -100) == signs


@pytest.mark.parametrize(("zeros", "bits"), [(0, 32 + 100), (30, 32 + 100), (100, 32)])
def test_places_are_named_only_where_that_is_cheaper(zeros, bits):
    values = np.arange(1.0, 101) * (np.arange(100) >= zeros)
    assert describe(values, 1, np.random.default_rng(0))[1] == bits


def test_top_k_keeps_what_its_signs_miss():
    sent = torch.tensor([[3.0, -1, 0.5, 0]])
    with ota.open_link(
        small({"uplink.scheme": "ideal", "network.clients": 1}), codecs=[ota.codecs.TopK(0.5, True)]
    ) as link:
        first, second = link.aggregate(sent).estimate, link.aggregate(0 * sent).estimate
    assert first.tolist() == [2, -2, 0, 0] and second.tolist() == [1, 1, 0, 0]


def test_an_unknown_access_is_named():
    with pytest.raises(ota.InputError, match=r"access.*spatial"):
        ota.open_link(small(digital("space")))
