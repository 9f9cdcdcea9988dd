"""Ray-traced files, gains that cannot be, and what is said about the channel in use."""

from pathlib import Path

import numpy as np
import pytest

import otafl_hw as ota
from phy.errors import InputError
from sim_backend.channels import propagation
from sim_backend.channels.propagation import Propagation
from tests.channels.bench import BENCH, TONES_HZ, Wire, scene

CASES = Path(__file__).parents[1] / "cases"
SQUARE = {"clients": 4, "aps": 2, "antennas": 2, "side_m": 50}
BEST_GAIN_DB = [-67.689, -75.162, -69.695, -71.177]
"""Of site.npz, by Sionna RT's own `cfr()`: its street canyon at 3.5 GHz, over 52 tones of 15,625 Hz."""


def traced(path, ofdm=None):
    return scene(network=SQUARE, ofdm=ofdm, model="file", file=path, snr_db=None)


def site(folder, **changes):
    with np.load(CASES / "site.npz") as file:
        arrays = dict(file)
    arrays |= {name: change(arrays.get(name)) for name, change in changes.items()}
    np.savez(folder / "site.npz", **arrays)
    return folder / "site.npz"


def normalised(tau):
    first = np.where(tau < 0, np.inf, tau).min(-1, keepdims=True)
    return np.where(tau < 0, -1, tau - first)


def test_a_traced_site_has_the_tracers_gains_and_no_map():
    world = traced(CASES / "site.npz")
    assert propagation.describe_network(world) == {"best_gain_db": pytest.approx(BEST_GAIN_DB, abs=0.002)}
    power = abs(Propagation(world).response("uplink", np.zeros(1), TONES_HZ).reshape(52, 2, 2, 4)) ** 2
    assert 10 * np.log10(power.mean((0, 2)).max(0)) == pytest.approx(BEST_GAIN_DB, abs=0.002)


def test_a_blocked_ap_hears_nothing_and_an_empty_trace_is_refused():
    gain = Propagation(traced(CASES / "blocked-ap.npz")).mean_gain
    assert gain[:, 0].all() and not gain[:, 1].any()
    with pytest.raises(InputError, match=r"no-paths\.npz.*holds no paths"):
        Propagation(traced(CASES / "no-paths.npz"))


def test_normalised_delays_are_named_but_shared_taps_are_not(tmp_path):
    facts = propagation.describe_network(traced(site(tmp_path, tau=normalised)))
    assert "normalize_delays=False" in facts["notes"][0]
    taps = site(tmp_path, tau=lambda tau: 0 * tau + 1e-7 * np.arange(14))
    assert "notes" not in propagation.describe_network(traced(taps))


def test_a_trace_holds_for_its_own_carrier(tmp_path):
    path = site(tmp_path, carrier_hz=lambda _: np.float32(3.51e9))
    assert Propagation(traced(path, {"carrier_hz": 3.51e9})).mean_gain.all()
    with pytest.raises(InputError, match=r"3\.51e\+09 Hz, but ofdm\.carrier_hz is 3\.5e\+09"):
        Propagation(traced(path, {"carrier_hz": 3.5e9}))


class Given:
    def __init__(self, gain, amplitude=1):
        self.gain, self.amplitude = gain, amplitude

    def mean_gain(self, scene, direction):
        return self.gain(scene.layout)

    def draw(self, scene, direction, index, rng):
        return ota.Paths(np.full((4, 2, 2, 1), self.amplitude), np.zeros(1))


def fixed(layout):
    return np.full_like(layout.gain, 1e-6)


def by_distance(layout):
    return 1e-4 / ((layout.client_xy[:, None] - layout.ap_xy) ** 2).sum(-1)


@pytest.mark.parametrize(
    ("name", "model", "placed"),
    [
        ("taps", None, True),
        ("indoor", None, True),
        ("user:Model", Given(fixed), False),
        ("user:Model", Given(by_distance), True),
        ("user:Model", Given(lambda layout: layout.gain / 10), True),
    ],
)
def test_the_gains_and_positions_described_are_those_in_use(name, model, placed):
    world = scene(network=SQUARE, model=name)
    facts = propagation.describe_network(world, model)
    assert facts["best_gain_db"] == pytest.approx(10 * np.log10(Propagation(world, model).mean_gain.max(1)))
    assert facts.get("client_positions_m") == (world.layout.client_xy.tolist() if placed else None)


def correlation(folder):
    np.savez(folder / "r.npz", correlation=np.tile(1.1 * np.eye(2), (4, 2, 1, 1)))
    return {"network.file": folder / "r.npz"}


def loud_site(folder):
    return {"channel.model": "file", "channel.file": site(folder, a=lambda a: a * 1e4)}


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform"])
@pytest.mark.parametrize(
    ("settings", "model", "source"),
    [
        (correlation, None, r"network\.file"),
        (loud_site, None, r"channel\.file"),
        (lambda _: {"network.client_gain_db": [55, 65]}, None, r"network\.client_gain_db"),
        (lambda _: {"network.gain_at_1m_db": 135}, None, r"network\.gain_at_1m_db"),
        (lambda _: {}, Given(lambda layout: 80 + 0 * layout.gain), "channel Given"),
        (lambda _: {}, Given(fixed, amplitude=-60), "channel Given: `draw`"),
    ],
)
def test_gains_over_0_db_need_a_relative_noise(tmp_path, backend, settings, model, source):
    settings = {f"network.{key}": value for key, value in SQUARE.items()} | settings(tmp_path)
    settings |= {"backend": backend, "ofdm.tones": 52}
    with pytest.raises(InputError, match=source + r".*Over 0 dB.*channel\.snr_db"):
        ota.open_link(ota.load_config("demo", settings), channel=model)
    with ota.open_link(ota.load_config("demo", settings | {"channel.snr_db": 30}), channel=model) as link:
        assert link.describe()["backend"] == backend


def test_only_gains_that_meet_thermal_noise_are_limited(tmp_path):
    assert Propagation(scene(snr_db=None), Wire()).mean_gain.max() == 1
    unused = scene(network=BENCH | {"client_gain_db": (9, 9)}, model="user:Model", snr_db=None)
    assert Propagation(unused, Given(fixed)).mean_gain.max() == 1e-6
    twin = traced(site(tmp_path, a=lambda a: a * 1e4))
    radios = ["ap0", "ap1", "ue0", "ue1", "ue2", "ue3"]
    assert Propagation(twin, own_noise=radios).mean_gain.max() > 1
    with pytest.raises(InputError, match="Over 0 dB"):
        Propagation(twin, own_noise=radios[1:])
