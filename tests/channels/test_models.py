import numpy as np
import pytest
import torch
from scipy.special import j0

from phy.errors import InputError
from phy.settings import Ofdm
from sim_backend.channels import propagation, tr38901
from sim_backend.channels.paths import Paths
from sim_backend.channels.propagation import Propagation
from sim_backend.limits import TDL_REACH, largest_shift_hz, problems
from sim_backend.seeding import channel
from sim_backend.settings import Channel, Impairments, Network
from sim_backend.waveform.medium import Medium
from tests.channels.bench import BENCH, RATE_HZ, TONES_HZ, Wire, error_db, scene

ROOM = {"clients": 3, "aps": 2, "antennas": 2, "side_m": 40, "height_m": 2}
CROWD = BENCH | {"clients": 40, "aps": 25, "antennas": 1, "client_gain_db": (0, 0)}
NOW = np.zeros(1)


def responses(world, rounds, direction="uplink", times_s=NOW, frequencies_hz=TONES_HZ):
    link, drawn = Propagation(world), []
    for index in rounds:
        link.start_round(index)
        drawn.append(link.response(direction, times_s, frequencies_hz))
    return np.array(drawn)


@pytest.mark.parametrize("model", ["rayleigh", "taps", "tdl"])
def test_the_covariance_is_the_layouts(model):
    world = scene(network=ROOM | {"aps": 1, "antennas": 3}, model=model)
    h = responses(world, range(600), frequencies_hz=TONES_HZ[:1])[:, 0, 0]
    error = np.einsum("ran,rbn->nab", h, h.conj()) / 600 - world.layout.correlation[:, 0]
    assert (abs(error) < 4 * world.layout.gain[..., None] / 600**0.5).all()


def test_taps_have_their_delays_and_powers():
    h = responses(scene(network=CROWD), [0], frequencies_hz=np.arange(8) * RATE_HZ / 8)
    powers, wanted = (abs(np.fft.ifft(h[0, 0], axis=0)) ** 2).mean((1, 2)), 10 ** -np.array([0, 0.4, 0.8])
    assert powers == pytest.approx(np.pad(wanted / wanted.sum(), (0, 5)), rel=4 / 1000**0.5, abs=1e-9)


@pytest.mark.parametrize("model", ["rayleigh", "tdl"])
def test_motion_has_clarkes_autocorrelation(model):
    world = scene(network=CROWD, model=model, speed_m_s=3)
    times_s = np.array([0, 0.01, 0.04, 0.07])
    h = responses(world, [0], times_s=times_s, frequencies_hz=NOW).reshape(4, -1)
    wanted = j0(2 * np.pi * 3 * 915e6 / 3e8 * times_s)
    assert (h * h[0].conj()).mean(1) == pytest.approx(wanted, abs=4 / 1000**0.5)


def test_a_line_of_sight_is_steady_and_tells_clients_apart():
    world = scene(network=CROWD | {"antennas": 2, "clients": 8}, model="tdl", tdl_profile="E")
    h = responses(world, [0], frequencies_hz=NOW).reshape(25, 2, 8)
    assert np.mean(abs(h) ** 2) == pytest.approx(1, abs=4 * 0.5 / 400**0.5)
    assert np.var(abs(h) ** 2) < 0.4
    assert abs(np.mean(h[:, 0] * h[:, 1].conj())) < 4 / 200**0.5


@pytest.mark.parametrize("model", ["tdl", "umi", "indoor"])
def test_a_moving_channel_is_one_run_of_sionnas(model):
    world = scene(network=ROOM, model=model, speed_m_s=2)
    source = tr38901.Tdl(world) if model == "tdl" else tr38901.SystemLevel(world)
    paths = source.draw(world, "uplink", 0, np.random.default_rng(1))
    with tr38901.seeded(np.random.default_rng(np.random.default_rng(1).integers(2**63))):
        wanted = source._sample(world if model == "tdl" else 1, 54, 1000.0)[0]
    assert error_db(paths.gains_at(np.array([0.053]))[0], wanted) < -65
    assert error_db(paths.gains_at(NOW)[0], paths.gains) < -100
    assert error_db(paths.gains, wanted) > -10
    assert paths.max_doppler_hz == largest_shift_hz(world.channel, world.ofdm)


@pytest.mark.parametrize("model", ["umi", "indoor"])
def test_system_level_draws_have_the_stated_mean_gain(model):
    state = torch.random.get_rng_state()
    link, energy = Propagation(scene(network=ROOM, model=model)), []
    for index in range(20):
        link.start_round(index)
        energy.append((abs(link.paths("downlink").gains) ** 2).sum(-1).mean(-1) / link.mean_gain)
    assert (abs(np.mean(energy, 0) - 1) < 5 * np.std(energy, 0) / 20**0.5).all()
    assert np.array_equal(Propagation(link.scene).mean_gain, link.mean_gain)
    assert torch.equal(state, torch.random.get_rng_state())


def test_indoor_path_loss_follows_the_wrapped_distance():
    """Within 5 m there is a line of sight, with 3 dB of shadowing."""
    network = ROOM | {"clients": 1, "aps": 30, "side_m": 100, "client_positions_m": [(99, 50)]}
    network["ap_positions_m"] = [(1, 50 + n / 100) for n in range(30)]
    gain_db = 10 * np.log10(Propagation(scene(network=network, model="indoor")).mean_gain)
    wanted_db = -32.4 - 17.3 * np.log10(8**0.5) - 20 * np.log10(0.915)
    assert gain_db.mean() == pytest.approx(wanted_db, abs=4 * 3 / 30**0.5)


@pytest.mark.parametrize("model", ["taps", "tdl", "umi"])
def test_rounds_and_directions_are_keyed(model):
    def draw(rounds, direction="uplink", **settings):
        return responses(scene(network=ROOM, model=model, **settings), rounds, direction)

    first, second, again = draw([1, 2, 1])
    assert first.shape == (1, 52, 4, 3)
    assert first.dtype == np.complex64
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, draw([1], "downlink")[0])
    assert np.array_equal(first, draw([1], "downlink", reciprocal=True)[0])
    assert np.array_equal(*draw([1, 2], static=True))


def test_the_response_does_not_depend_on_the_chunks(monkeypatch):
    world, times_s = scene(speed_m_s=1), np.array([0, 0.1])
    whole = responses(world, [0], times_s=times_s)
    monkeypatch.setattr(propagation, "CHUNK_VALUES", 1)
    assert np.array_equal(responses(world, [0], times_s=times_s), whole)


def test_a_users_path_turns_as_stated():
    h = Propagation(scene(), Wire(1e-6, 10.0)).response("downlink", np.array([0.02]), TONES_HZ)
    assert h[0, :, 3, 1] == pytest.approx(np.exp(2j * np.pi * (0.2 - TONES_HZ * 1e-6)), abs=1e-6)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("mean_gain", np.ones(4), "shape"),
        ("mean_gain", np.full((4, 2), -60.0), "not dB"),
        ("draw", (np.ones((4, 2, 2, 1)), NOW), "must return Paths"),
        ("draw", Paths(np.ones((2, 4, 2, 1)), NOW), "clients, aps, antennas, paths"),
        ("draw", Paths(np.ones((4, 2, 2, 1)), np.zeros(3)), "does not fit"),
        ("draw", Paths(np.full((4, 2, 2, 1), np.nan), NOW), "NaN"),
        ("draw", Paths(np.ones((4, 2, 2, 1)), np.ones(1)), "in seconds"),
        ("draw", Paths(np.ones((4, 2, 2, 1)), NOW, 1e4), "Doppler"),
        ("draw", Paths(np.ones((4, 2, 2, 2)), np.array([0, 17e-6])), "Set it to 17"),
    ],
)
def test_a_users_mistake_is_named(method, result, message):
    model = Wire()
    setattr(model, method, lambda *_: result)
    with pytest.raises(InputError, match=message):
        Propagation(scene(), model)


@pytest.mark.parametrize("model", [Wire, object()])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(InputError, match="mean_gain"):
        Propagation(scene(), model)


def test_drawn_delays_must_fit_beside_the_timing_offsets():
    world = scene(network=ROOM | {"side_m": 400}, ofdm={"subcarrier_spacing_hz": 120e3}, model="umi")
    with pytest.raises(InputError, match=r"cyclic_prefix.*timing offsets"):
        Medium(world, Impairments(), "shared")


@pytest.mark.parametrize("profile", TDL_REACH)
def test_the_profiles_reach_is_sionnas(profile):
    assert channel.tr38901.TDL(profile, 1.0, 1e9).delays.max().item() == pytest.approx(TDL_REACH[profile])


def found(network=BENCH, ofdm=None, impairments=None, sample_level=True, clock="shared", **settings):
    sections = Network(**network), Channel(**settings), Ofdm(**ofdm or {}), Impairments(**impairments or {})
    return problems(*sections, sample_level, clock)


@pytest.mark.parametrize(
    "settings",
    [
        {"clock": "gpsdo"},
        {"clock": "free"},
        {"ofdm": {"cyclic_prefix": 14}},
        {"ofdm": {"cyclic_prefix": 2}, "sample_level": False},
        {"ofdm": {"cyclic_prefix": 2}, "impairments": {"enabled": False}},
    ],
)
def test_the_bench_fits(settings):
    assert found(model="taps", **settings) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "taps", "ofdm": {"cyclic_prefix": 13}}, "Set it to 14"),
        ({"model": "tdl", "delay_spread_s": 2e-6, "sample_level": False}, "Set it to 20"),
        ({"clock": "gpsdo", "ofdm": {"subcarrier_spacing_hz": 480e3}}, "Set it to 23"),
        ({"model": "taps", "tap_powers_db": [0]}, "1 powers for the 3 delays"),
        ({"model": "rice"}, "none of"),
        ({"options": {"k": 1}}, "channel.options"),
        ({"model": "file"}, "needs an .npz"),
        ({"file": "x.npz"}, "would ignore it"),
        ({"model": "file", "file": "x.npz", "speed_m_s": 1}, "doppler"),
        ({"model": "umi"}, "needs positions"),
        ({"model": "umi", "network": ROOM, "ofdm": {"carrier_hz": 433e6}}, "0.5 to 100 GHz"),
        ({"model": "tdl", "network": {"clients": 1000, "aps": 1000}}, "at most"),
        ({"ofdm": {"tones": "model"}}, "ofdm.tones"),
        ({"speed_m_s": 100, "ofdm": {"carrier_hz": 28e9}}, "Doppler"),
        ({"impairments": {"noise_dbm": {"ap2": -90}}}, "no radio ap2"),
    ],
)
def test_a_problem_is_told_before_the_run(settings, message):
    (problem,) = found(**settings)
    assert message in problem
