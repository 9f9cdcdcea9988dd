"""Fading that goes on between rounds, and clients that move."""

import numpy as np
import pytest
from scipy.special import j0

import otafl_hw as ota
from sim_backend.channels.propagation import Propagation
from sim_backend.layout import SHADOW_DISTANCE_M
from tests.channels.bench import BENCH, Wire, error_db, scene

CROWD = BENCH | {"clients": 40, "aps": 25, "antennas": 1, "client_gain_db": (0, 0)}
ROOM = {"clients": 3, "aps": 2, "antennas": 4, "side_m": 40, "height_m": 2}


def channel_at(link, index, time_s=0.0):
    link.start_round(index)
    return link.response("uplink", np.array([time_s]), np.array([1e5]))[0, 0]


@pytest.mark.parametrize("first", [1, 10**7])
@pytest.mark.parametrize("model", ["rayleigh", "taps", "tdl"])
def test_the_correlation_between_rounds_is_clarkes(model, first):
    link = Propagation(scene(network=CROWD, model=model, speed_m_s=3, round_interval_s=0.01))
    lags = np.array([0, 1, 2, 4, 7, 12])
    h = np.array([channel_at(link, first + lag).ravel() for lag in lags])
    products = h * h[0].conj()
    wanted = j0(2 * np.pi * 3 * 915e6 / 299_792_458 * 0.01 * lags)
    assert (abs(products.mean(1) - wanted) < 4 * products.std(1) / 1000**0.5).all()


@pytest.mark.parametrize("model", ["taps", "tdl", "umi"])
def test_a_round_begins_where_the_last_would_have_gone_on(model):
    """With correlated antennas, and a layout that changes."""
    link = Propagation(
        scene(network=ROOM | {"shadowing_db": 0}, model=model, speed_m_s=2, round_interval_s=0.02)
    )
    for index in (1, 77):
        begins = channel_at(link, index + 1)
        assert error_db(channel_at(link, index, 0.02), begins) < -25
        assert error_db(channel_at(link, index), begins) > -15


def test_the_fading_never_jumps_as_the_correlation_changes():
    """Eigenvectors may change their signs from one matrix to the next."""
    world = scene(network=ROOM | {"clients": 20, "aps": 10, "wrap": False}, speed_m_s=1, round_interval_s=1)
    scenes = [world.at(step / 20) for step in range(20)]
    roots = np.array([each.root / np.sqrt(each.layout.gain)[..., None, None] for each in scenes])
    assert abs(np.diff(roots, axis=0)).max() < 0.3


def test_a_round_does_not_depend_on_those_before_it():
    used, fresh = (Propagation(scene(network=ROOM, speed_m_s=2, round_interval_s=0.3)) for _ in range(2))
    for index in range(5):
        channel_at(used, index)
    assert np.array_equal(channel_at(used, 5), channel_at(fresh, 5))
    assert used.noise_mw("uplink") == Propagation(used.scene).noise_mw("uplink")


@pytest.mark.parametrize("model", ["taps", "tdl", "umi"])
def test_the_power_follows_a_client_that_goes_away(model):
    network = {"clients": 1, "aps": 60, "antennas": 1, "wrap": False, "shadowing_db": 0, "height_m": 8}
    network |= {"client_positions_m": [(0, 0)], "ap_positions_m": [(n / 100, 6) for n in range(60)]}
    world = scene(network=network, model=model, speed_m_s=10, round_interval_s=1)
    link, later = Propagation(world), world.at(100)
    assert np.linalg.norm(later.layout.client_xy) == pytest.approx(1000)
    before, after = (10 * np.log10(abs(channel_at(link, index)) ** 2).mean() for index in (1, 101))
    # From 10 m to 1 km. In TR 38.901 the client also loses its line of sight: 52.6 dB become 127.5.
    assert before - after == pytest.approx(75.2, abs=4 * 10 / 60**0.5)


def test_clients_stay_in_a_square_that_wraps():
    later = scene(network=ROOM, speed_m_s=30, round_interval_s=1).at(1234.5).layout.client_xy
    assert ((later >= 0) & (later < 40)).all()


@pytest.mark.parametrize("distance_m", [1e-6, 4, 13, 100])
def test_shadowing_changes_as_in_gudmundsons_model(distance_m):
    world = scene(network={"clients": 60, "aps": 50, "antennas": 1}, speed_m_s=1, round_interval_s=1)
    start, later = (world.at(time_s).layout.shadow_db.ravel() / 10 for time_s in (0, distance_m))
    for values, wanted in ((later**2, 1), (start * later, np.exp(-distance_m / SHADOW_DISTANCE_M))):
        assert values.mean() == pytest.approx(wanted, abs=4 * values.std() / 3000**0.5)


def test_a_users_model_is_told_the_time_and_gets_the_same_numbers():
    class Told(Wire):
        def draw(self, scene, direction, index, rng):
            told.append((index, scene.time_s, rng.random()))
            return super().draw(scene, direction, index, rng).later(scene.time_s)

    told = []
    link = Propagation(scene(round_interval_s=0.25), Told(doppler_hz=0.5))
    told.clear()
    turned = [channel_at(link, index)[0, 0] for index in (1, 3)]
    assert [each[:2] for each in told] == [(1, 0), (3, 0.5)]
    assert told[0][2] == told[1][2]
    assert turned == pytest.approx([1, 1j], abs=1e-6)


def test_a_files_paths_go_on_turning(tmp_path):
    ota.save_channel(
        tmp_path / "a.npz", ota.Paths(np.ones((4, 2, 2, 1), complex), np.zeros(1), np.array([0.5]))
    )
    link = Propagation(scene(model="file", file=tmp_path / "a.npz", round_interval_s=0.25))
    assert channel_at(link, 3)[0, 0] == pytest.approx(1j, abs=1e-6)


def test_a_static_channel_has_no_time():
    with pytest.raises(ota.InputError, match="round_interval_s"):
        ota.load_config("demo", {"channel.static": True, "channel.round_interval_s": 1})
