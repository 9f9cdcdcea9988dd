"""Files whose variable, axes and level the user names, as .npz and as MATLAB saves them."""

import io
import os
import signal
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import otafl_hw as ota
from otafl_hw.build.backends import scene_of
from phy.errors import InputError
from phy.streams import complex_normal, stream
from sim_backend import arrays
from sim_backend.channels.propagation import Propagation, delay_span_s, describe_network
from sim_backend.child import Child, Crash
from sim_backend.layout import local_scattering
from tests.channels.bench import TONES_HZ, error_db

FORMATS = ["npz", "v7", "v7.3"]
GAINS = 1e-3 * complex_normal(stream(0, "gains"), 4, 2, 2, 3) * [1, 0.6, 0.4]
DELAYS_S = stream(0, "delays").uniform(0.1e-6, 2e-6, (4, 2, 1, 3)).repeat(2, 2)
CARRIER_HZ = 915e6
GRID_HZ = CARRIER_HZ + np.arange(-40, 41) * 20e3
AXES = ["clients", "aps", "antennas", "frequencies"]
RESPONSE = {"variable": "H", "axes": AXES, "level_db": 0, "frequencies_hz": "f"}
CIR = {"a": GAINS.transpose(1, 2, 0, 3)[:, :, :, None, :, None], "tau": DELAYS_S[:, :, 0].swapaxes(0, 1)}


@pytest.fixture(autouse=True, scope="module")
def one_reader():
    yield Child.of(arrays.MATLAB)


def as_matlab(values):
    values = np.atleast_2d(values)
    while values.ndim > 2 and values.shape[-1] == 1:
        values = values[..., 0]
    return values


def write(folder, form, **variables):
    path = folder / ("x.npz" if form == "npz" else "x.mat")
    if form == "npz":
        np.savez(path, **variables)
    elif form != "v7.3":
        scipy.io.savemat(path, {k: as_matlab(v) for k, v in variables.items()}, do_compression=form == "v7")
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, values in variables.items():
                stored = np.ascontiguousarray(as_matlab(values).T)
                if stored.dtype.kind == "c":
                    stored = stored.astype(complex).view([("real", float), ("imag", float)])
                file.create_dataset(name, data=stored).attrs["MATLAB_class"] = np.bytes_("double")
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def response(frequencies_hz, gains=GAINS, delays_s=DELAYS_S):
    ramps = np.exp(-2j * np.pi * delays_s[..., None] * (frequencies_hz - CARRIER_HZ))
    return (gains[..., None] * ramps).sum(-2)


def config_of(path, channel=RESPONSE, **settings):
    own = {"backend": "sionna", "channel": {"model": "file", "file": path} | channel}
    return ota.load_config("virtual-lab", own | settings)


def opened(*arguments, **settings):
    return Propagation(scene_of(config_of(*arguments, **settings)))


def on_tones(link):
    """[clients, aps, antennas, tones]"""
    got = link.response("uplink", np.zeros(1), TONES_HZ)[0].T
    return got.reshape(len(got), link.scene.network.aps, -1, len(TONES_HZ))


WANTED = response(CARRIER_HZ + TONES_HZ)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_a_response_is_read_by_its_axes_and_level(tmp_path, form, order):
    path = write(tmp_path, form, H=1000 * response(GRID_HZ).transpose(order), f=GRID_HZ, other=np.eye(3))
    link = opened(path, RESPONSE | {"axes": [AXES[axis] for axis in order], "level_db": -60})
    assert error_db(on_tones(link), WANTED) < -55
    assert delay_span_s(link.paths("uplink")) < 3e-6


@pytest.mark.parametrize(
    ("offsets_hz", "bulk_s"),
    [
        (TONES_HZ, 0),
        (np.arange(-512, 512) * 50e6 / 1024 + 3e6, 10.24e-6),  # wide, and centred in its delays
        (np.arange(-50, 50) * 180e3, 0),
        (np.arange(9000, -9000, -1) * 50.0, -1e-6),
        (np.fft.fftfreq(64, 1e-6), 0),
    ],
    ids=["own tones", "wide", "coarse", "fine and falling", "fft order"],
)
def test_any_grid_that_covers_the_band_gives_the_same_channel(tmp_path, offsets_hz, bulk_s):
    measured = response(CARRIER_HZ + offsets_hz, GAINS, DELAYS_S + bulk_s) * (offsets_hz != 0)
    link = opened(write(tmp_path, "npz", H=measured, f=CARRIER_HZ + offsets_hz))
    assert error_db(on_tones(link), response(CARRIER_HZ + TONES_HZ, GAINS, DELAYS_S + bulk_s)) < -50
    assert delay_span_s(link.paths("uplink")) < 3e-6


@pytest.mark.parametrize("span_s", [0, 1e-6, 5e-6, 12e-6])
@pytest.mark.parametrize(("seed", "step_hz"), list(enumerate([5e3, 13e3, 21e3, 30e3])))
def test_paths_within_the_prefix_are_fitted(tmp_path, seed, span_s, step_hz):
    delays_s = stream(seed, "delays").uniform(0, span_s, (4, 2, 1, 3))
    grid_hz = CARRIER_HZ + np.arange(-450e3, 450e3, step_hz)
    path = write(tmp_path, "npz", H=response(grid_hz, GAINS, delays_s))
    link = opened(path, RESPONSE | {"frequencies_hz": grid_hz[[0, -1]].tolist()})
    assert error_db(on_tones(link), response(CARRIER_HZ + TONES_HZ, GAINS, delays_s)) < -50
    assert delay_span_s(link.paths("uplink")) < span_s + 1e-6


def test_a_measurements_noise_is_left_out_and_named(tmp_path):
    noise = 10 ** (-27 / 20) * 1.2e-3 * complex_normal(stream(0, "noise"), 4, 2, 2, len(GRID_HZ))
    link = opened(write(tmp_path, "npz", H=response(GRID_HZ) + noise, f=GRID_HZ))
    assert error_db(on_tones(link), WANTED) < -32 and delay_span_s(link.paths("uplink")) < 3e-6
    facts = describe_network(link.scene)
    assert facts["response_misfit_db"] == pytest.approx(-26, abs=3) and "leave out" in facts["notes"][0]


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform"])
@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
def test_one_channel_gives_one_error_in_every_form(tmp_path, backend, scheme):
    def error(form, channel, **variables):
        config = config_of(
            write(tmp_path, form, **variables), channel, backend=backend, uplink={"scheme": scheme}
        )
        figures = ota.measure_link(config, 1, size=4000)
        return figures["uplink_nmse_db"], figures["downlink_nmse_db"]

    wanted, measured = error("npz", {}, **CIR), {"H": response(GRID_HZ), "f": GRID_HZ}
    assert max(wanted) < -10
    assert error("v7", {}, **CIR) == pytest.approx(wanted, abs=1e-3)
    assert error("v7.3", RESPONSE, **measured) == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize("form", FORMATS)
def test_named_paths_have_their_own_delays_or_share_them(tmp_path, form):
    shared_s = np.array([0, 1e-6, 2e-6])
    path = write(tmp_path, form, g=GAINS.T, own=DELAYS_S.T, shared=shared_s[:, None])
    channel = {"variable": "g", "axes": ["paths", "antennas", "aps", "clients"], "level_db": 0}
    for named, delays_s in (("own", DELAYS_S), ("shared", shared_s), ([0, 2e-6], shared_s)):
        got = on_tones(opened(path, channel | {"delays_s": named}))
        assert error_db(got, response(CARRIER_HZ + TONES_HZ, GAINS, delays_s)) < -110


@pytest.mark.parametrize("form", FORMATS[1:])
@pytest.mark.parametrize(("draws", "paths"), [((), 1), ((2,), 1), ((2,), 3)])
def test_the_axes_that_matlab_drops_from_a_trace_come_back(tmp_path, form, draws, paths):
    cut = {"a": CIR["a"][..., :paths, :], "tau": CIR["tau"][..., :paths]}
    path = write(tmp_path, form, **{k: np.broadcast_to(v, draws + v.shape) for k, v in cut.items()})
    wanted = response(CARRIER_HZ + TONES_HZ, GAINS[..., :paths], DELAYS_S[..., :paths])
    assert error_db(on_tones(opened(path, {})), wanted) < -110


def test_clients_are_drawn_from_a_pool_by_the_seed(tmp_path):
    pool = 1e-3 * complex_normal(stream(0, "pool"), 2, 30, 4)
    channel = {"variable": "H", "axes": ["draws", "positions", "antennas"], "level_db": 0}
    path, drawn = write(tmp_path, "npz", H=pool), []
    for seed, clients in ((0, 4), (0, 30), (1, 4)):
        link = opened(path, channel, seed=seed, network={"clients": clients})
        drawn.append(rows := describe_network(link.scene)["pool_positions"])
        link.start_round(3)
        assert error_db(on_tones(link)[..., 0], pool[1, rows].reshape(clients, 2, 2)) < -110
    assert drawn[0] == drawn[1][:4] != drawn[2] and len(set(drawn[1])) == 30
    with pytest.raises(InputError, match="30 positions, too few for the 31"):
        opened(path, channel, network={"clients": 31})


def test_a_channel_over_the_noise_is_its_snr_at_one_milliwatt(tmp_path):
    path = write(tmp_path, "npz", h=np.full((4, 4), 3j))
    channel = {"variable": "h", "axes": ["clients", "antennas"], "level_db": "noise", "snr_db": None}
    link = opened(path, channel)
    assert link.mean_gain / (52 * link.noise_mw("uplink")) == pytest.approx(np.full((4, 2), 9))


CELL_FREE = {"variable": "R", "axes": ["antennas", "antennas", "aps", "clients"], "level_db": -94}


def correlations(clients, aps, antennas):
    rng = stream(0, "correlations")
    shapes = local_scattering(rng.uniform(-3, 3, (clients, aps)), 0.3, antennas)
    return rng.uniform(0.1, 9, (clients, aps, 1, 1)) * shapes


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("counts", [(3, 2, 4), (3, 3, 3), (1, 1, 2), (3, 5, 1)])
def test_cell_free_matrices_load_with_one_line(tmp_path, form, counts):
    wanted = correlations(*counts)
    path = write(tmp_path, form, R=wanted.transpose(2, 3, 1, 0), D=np.ones((2, 3)))
    config = ota.load_config("demo", {"network": {"file": path} | CELL_FREE})
    assert (config.network.clients, config.network.aps, config.network.antennas) == counts
    assert scene_of(config).layout.correlation * 10**9.4 == pytest.approx(wanted)
    scene = scene_of(ota.load_config(config, {"network.level_db": "noise"}))
    assert scene.layout.correlation / (52 * scene.noise_mw("uplink", 0)) == pytest.approx(wanted)


def test_the_seed_takes_a_set_up_and_its_clients(tmp_path):
    setups = np.stack([correlations(9, 2, 2), 2 * correlations(9, 2, 2)])
    network = CELL_FREE | {"axes": ["antennas", "antennas", "aps", "positions", "draws"], "clients": 3}
    (tmp_path / "base.yaml").write_text("extends: demo\nnetwork: {file: x.mat}")
    write(tmp_path, "v7", R=setups.transpose(3, 4, 2, 1, 0))
    for seed in (2, 3):
        layout = scene_of(ota.load_config(tmp_path / "base.yaml", {"network": network, "seed": seed})).layout
        rows = stream(seed, "pool").permutation(9)[:3]
        assert layout.correlation * 10**9.4 == pytest.approx(setups[seed % 2, rows])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (dict.fromkeys(CELL_FREE), r"no `correlation`, but `R` \[2, 2, 2, 3\]"),
        ({"level_db": None}, r"network\.level_db: a named array needs"),
        ({"axes": ["clients", "aps", "antennas", "antennas"]}, r"shape \[2, 2, 2, 3\], not \[clients"),
        ({"axes": ["aps", "antennas", "antennas", "clients"]}, "not Hermitian"),
        ({"axes": ["antennas", "aps", "clients"]}, "should come twice"),
        ({"level_db": 0}, "Over 0 dB"),
    ],
)
def test_mislabelled_matrices_are_refused(tmp_path, network, message):
    path = write(tmp_path, "v7", R=correlations(3, 2, 2).transpose(2, 3, 1, 0))
    with pytest.raises(InputError, match=message):
        describe_network(scene_of(ota.load_config("demo", {"network": {"file": path} | CELL_FREE | network})))


H = response(GRID_HZ)


@pytest.mark.parametrize(
    ("variables", "channel", "message"),
    [
        ({}, {"variable": "h"}, r"no variable `h`; it holds `H` \[4, 2, 2, 81\], `f` \[1, 81\]"),
        ({}, dict.fromkeys(RESPONSE), r"it holds `H` .* set channel\.variable"),
        ({}, {"axes": AXES[::-1]}, "has 4 frequencies, 2 antennas, 2 aps, 81 clients, but"),
        ({}, {"axes": ["clients", "antennas", "frequencies"]}, r"shape \[4, 2, 2, 81\], not"),
        ({}, {"axes": ["clients", "aps", "aps", "frequencies"]}, "`aps` should come once"),
        ({}, {"axes": ["draws", *AXES[1:]]}, "either `clients`"),
        ({}, {"level_db": None}, r"channel\.level_db: a named array needs"),
        ({}, {"level_db": "-60 dB"}, "level_db: should be a number .* or `noise`, not '-60 dB'"),
        ({}, {"level_db": True}, "level_db: should be a number"),
        ({}, {"frequencies_hz": 2e4}, r"should be a variable's name, or \[first, last\]"),
        ({"f": GRID_HZ * 1e9}, {}, "must be in Hz"),
        ({}, {"frequencies_hz": None}, "need each other"),
        ({}, {"frequencies_hz": [-8e5, 8e5]}, "covers -800,000 to 800,000 Hz.*not offsets"),
        ({}, {"frequencies_hz": [914.7e6, 916.3e6]}, "lie from 914,593,750 to 915,406,250"),
        ({"f": GRID_HZ[1:]}, {}, "has 81 entries"),
        ({"f": GRID_HZ.round(-5)}, {}, "twice"),
        ({"H": abs(H)}, {}, "must be complex"),
        ({"H": H * np.nan}, {}, "NaN"),
        ({"H": H * 0}, {}, "is 0 for all"),
        ({"H": H * 1e4}, {"snr_db": None}, "Over 0 dB"),
        ({"H": np.array({"csi": 1.0})}, {}, "not a full array"),
        ({"H": H[..., ::20], "f": GRID_HZ[::20]}, {}, "has 5 frequencies"),
        ({"H": H * (abs(GRID_HZ - CARRIER_HZ) > 3.5e5)}, {}, "gap is too wide"),
        ({"H": response(GRID_HZ, GAINS, np.array([0, 1e-6, 25e-6]))}, {}, r"unexplained.*cyclic_prefix"),
        ({"H": complex_normal(stream(0, "noise"), *H.shape)}, {}, "unexplained"),
    ],
)
def test_a_mismatch_says_what_was_found(tmp_path, variables, channel, message):
    path = write(tmp_path, "v7", **{"H": H, "f": GRID_HZ} | variables)
    with pytest.raises(InputError, match=message):
        opened(path, RESPONSE | channel)


@pytest.mark.parametrize(("form", "name"), [("npz", "y.mat"), ("v7", "y.npz")])
def test_a_file_is_read_whatever_its_name(tmp_path, form, name):
    link = opened(write(tmp_path, form, H=H, f=GRID_HZ).rename(tmp_path / name))
    assert error_db(on_tones(link), WANTED) < -55


def test_a_huge_array_is_refused_unread(tmp_path):
    shape = (4, 2, 2, 10**9)
    with h5py.File(write(tmp_path, "v7.3", f=GRID_HZ), "r+") as file:
        file.create_dataset("H", shape[::-1], float, chunks=True).attrs["MATLAB_class"] = np.bytes_("double")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<c8", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("H.npy", header.getvalue())
    for name in ("x.mat", "x.npz"):
        with pytest.raises(InputError, match=r"1000000000\], it unpacks to more than 2 GiB"):
            opened(tmp_path / name)


@pytest.mark.parametrize("form", ["v7", "v7.3"])
@given(place=st.floats(0, 0.999), cut=st.booleans())
def test_a_damaged_mat_file_is_refused_or_gives_its_channel(tmp_path_factory, form, place, cut):
    """Version 7.3 has no checksum, so there it is only cut."""
    path = write(tmp_path_factory.mktemp("damage"), form, **CIR)
    data = bytearray(path.read_bytes())
    data[at := int(place * len(data))] ^= 0xFF
    path.write_bytes(data[:at] if cut or form == "v7.3" else data)
    try:
        assert error_db(on_tones(opened(path, {})), WANTED) < -110
    except InputError as error:
        assert str(path) in str(error)


def test_a_type_code_that_crashes_scipy_is_refused(tmp_path):
    path = write(tmp_path, "v6", **CIR)
    data = bytearray(path.read_bytes())
    data[data.index(b"\1\0\1\0a\0\0\0") + 9] ^= 0x55
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        opened(path, {})


def test_a_child_outlives_a_crash_and_a_hang_and_ends_with_its_last_holder(tmp_path):
    (tmp_path / "work.py").write_text("from os import getpid, _exit\nfrom time import sleep")
    child = Child.of(tmp_path / "work.py")
    with pytest.raises(Crash, match="status 3"):
        child.call("_exit", 3)
    with pytest.raises(Crash, match="no answer in"):
        child.call("sleep", 1000, limit_s=0.01)
    assert child.call("getpid") == Child.of(tmp_path / "work.py").call("getpid")
    process = child._process
    del child
    assert process.poll() is not None


def test_a_child_outlives_a_ctrl_c_between_calls(tmp_path):
    (tmp_path / "work.py").write_text("from os import getpid\n")
    child = Child.of(tmp_path / "work.py")
    os.kill(pid := child.call("getpid"), signal.SIGINT)
    assert child.call("getpid") == pid
