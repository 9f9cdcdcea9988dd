"""Channel files as their makers leave them: with gaps, padding, junk and other variables, or in other formats."""

import struct
import zlib

import h5py
import numpy as np
import pytest
import scipy.io

import otafl_hw as ota
from sim_backend import arrays
from sim_backend.child import Child
from tests.channels.test_measured import CIR, DELAYS_S, FORMATS, GAINS, config_of, write

FLAT = {"variable": "H", "axes": ["clients", "aps", "antennas"], "level_db": 0}
POOL = FLAT | {"axes": ["positions", "aps", "antennas"]}
PATHS = FLAT | {"axes": ["clients", "aps", "antennas", "paths"], "delays_s": "delay"}
WIFI = FLAT | {"axes": ["clients", "aps", "antennas", "frequencies"], "frequencies_hz": "f"}
WIFI_HZ = 911e6 + np.fft.fftfreq(64, 1 / 20e6)
"""The used band lies 4 MHz above the middle."""
GUARDS = abs(WIFI_HZ - 911e6) > 8.2e6
CSI = (GAINS[..., None] * np.exp(-2j * np.pi * DELAYS_S[..., None] / 10 * (WIFI_HZ - 915e6))).sum(-2)


@pytest.fixture(autouse=True, scope="module")
def one_reader():
    yield Child.of(arrays.MATLAB)


def facts(path, channel, **settings):
    with ota.open_link(config_of(path, channel, **settings)) as link:
        return link.describe()


def estimate(path, channel):
    """A noisy sum, which depends on every gain and delay."""
    with ota.open_link(config_of(path, channel)) as link:
        return link.aggregate(np.random.default_rng(0).standard_normal((4, 200))).estimate.numpy()


def marked(values, where, mark=np.nan):
    values = np.array(values)
    values[where] = mark
    return values


@pytest.mark.parametrize("form", FORMATS)
def test_a_pool_gives_only_places_that_were_measured_on_all_links(tmp_path, form):
    pool = 1e-4j * np.arange(1, 13)[:, None, None] * np.ones((2, 2))
    pool[::2], pool[1, 1, 0] = np.nan, np.nan
    path = write(tmp_path, form, H=pool)
    found = facts(path, POOL, network={"clients": 5})
    places = np.array(found["pool_positions"])
    assert sorted(places) == [3, 5, 7, 9, 11]
    assert found["best_gain_db"] == pytest.approx(20 * np.log10(1e-4 * (places + 1)), abs=1e-3)
    assert facts(path, POOL)["pool_positions"] == places[:4].tolist()
    with pytest.raises(ota.InputError, match=r"5 positions, too few for the 6.*At 7 more, `H` is NaN"):
        facts(path, POOL, network={"clients": 6})


def test_a_pool_of_correlation_matrices_may_have_gaps_too(tmp_path):
    path = write(tmp_path, "npz", gain=np.array([np.nan, 1e-7, np.nan, 1e-8, np.nan]))
    network = {"file": path, "variable": "gain", "axes": ["positions"], "level_db": 0, "clients": 2}
    with ota.open_link(ota.load_config("demo", {"network": network})) as link:
        assert sorted(link.describe()["best_gain_db"]) == pytest.approx([-80, -70])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("padding", [0, np.nan])
def test_antennas_share_delays_that_are_padded_with_nan(tmp_path, form, padding):
    """As in DeepMIMO. The last client has no path."""
    absent = np.arange(3) >= np.array([3, 2, 1, 0])[:, None, None, None]
    wanted = estimate(write(tmp_path, "npz", H=np.where(absent, 0, GAINS), delay=DELAYS_S), PATHS)
    delays_s = np.where(absent, np.nan, DELAYS_S)[:, :, 0]
    path = write(tmp_path, form, H=np.where(absent, padding, GAINS), delay=delays_s)
    assert estimate(path, PATHS) == pytest.approx(wanted, abs=1e-5)
    assert "Blocked, with no path to any other radio: ue3." in facts(path, PATHS)["notes"]


@pytest.mark.parametrize(("gain", "delay_s"), [(np.nan, np.nan), (0, np.nan), (1e-3, -1)])
def test_an_unused_path_of_a_trace_has_no_effect(tmp_path, gain, delay_s):
    last = np.s_[..., 2, :]
    wanted = estimate(write(tmp_path, "npz", a=marked(CIR["a"], last, 0), tau=CIR["tau"]), {})
    path = write(tmp_path, "npz", a=marked(CIR["a"], last, gain), tau=marked(CIR["tau"], (..., 2), delay_s))
    assert estimate(path, {}) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("where", "mark", "told"),
    [
        ((..., 0), 4e-3 + 2e-3j, True),
        ((..., GUARDS | (WIFI_HZ == 911e6)), 4e-3 + 2e-3j, True),
        ((..., 0), np.nan, False),
        ((1, 0, 1, 0), np.nan, False),
    ],
    ids=["constant at DC", "constant in the guards too", "NaN", "NaN on one link"],
)
def test_null_subcarriers_are_left_out(tmp_path, where, mark, told):
    wanted = estimate(write(tmp_path, "npz", H=marked(CSI * ~GUARDS, (..., 0), 0), f=WIFI_HZ), WIFI)
    path = write(tmp_path, "npz", H=marked(CSI * ~GUARDS, where, mark), f=WIFI_HZ)
    assert estimate(path, WIFI) == pytest.approx(wanted, abs=1e-5)
    assert ("911,000,000 Hz. They were left out" in str(facts(path, WIFI).get("notes"))) == told


def test_a_constant_that_the_paths_explain_is_kept(tmp_path):
    response = 1e-3 * np.exp(-2j * np.pi * DELAYS_S[..., :1] / 10 * (WIFI_HZ - 911e6))
    assert "notes" not in facts(write(tmp_path, "npz", H=response, f=WIFI_HZ), WIFI)


@pytest.mark.parametrize(
    ("variables", "channel", "message"),
    [
        ({"H": marked(GAINS[..., 0], (2, 1))}, FLAT, "not measured, first at clients 2, aps 1, antennas 0"),
        ({"H": marked(GAINS[..., 0], 2, 9.97e36)}, POOL, "fill values"),
        ({"H": GAINS, "delay": marked(DELAYS_S, (0, 0, 0, 1))}, PATHS, "NaN for a path that has a gain"),
        ({"H": GAINS, "delay": DELAYS_S[:3]}, PATHS, r"shape of the gains, \[4, 2, 2, 3\]"),
        ({"H": marked(CSI, (..., 0), 9 * GAINS[..., 1]), "f": WIFI_HZ}, WIFI, "lies at 911,000,000 Hz.*NaN"),
        ({"H": CSI, "f": marked(WIFI_HZ, 0)}, WIFI, "`f` holds NaN, but each of the 64 frequencies"),
    ],
)
def test_a_gap_that_cannot_be_filled_is_named(tmp_path, variables, channel, message):
    with pytest.raises(ota.InputError, match=message):
        facts(write(tmp_path, "npz", **variables), channel)


def test_other_formats_are_named_with_the_way_to_convert_them(tmp_path):
    np.save(tmp_path / "a.npy", GAINS)
    scipy.io.netcdf_file(tmp_path / "b.nc", "w").close()
    h5py.File(tmp_path / "c.mat", "w").close()
    (tmp_path / "d.mat").write_text("# Created by Octave 7.3.0\n# name: H\n")
    (tmp_path / "e.npz").touch()
    messages = r"\.npy, .*np\.savez", "NetCDF.*np.savez", "HDF5.*save -v7", "Octave.*save -v7", "empty"
    for path, message in zip(sorted(tmp_path.iterdir()), messages, strict=True):
        with pytest.raises(ota.InputError, match=f"it is .*{message}"):
            facts(path, FLAT)


def element(kind, content):
    """A data element of MATLAB's format v5."""
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def variable(class_code, *parts):
    return element(14, element(6, struct.pack("<II", class_code, 0)) + b"".join(parts))


def nameless_column(class_code, kind, values):
    size, name = element(5, struct.pack("<ii", len(values), 1)), element(1, b"")
    return variable(class_code, size, name, element(kind, values.tobytes()))


def with_objects(path, **classes):
    """As `-v7` stores objects: each has three names and a reference, but no size, and their contents come last."""
    reference = nameless_column(13, 6, np.array([0xDD000000, 2, 1, 1, 1, 1], "<u4"))
    objects = b""
    for name, kind in classes.items():
        packed = zlib.compress(
            variable(17, *(element(1, each.encode()) for each in (name, "MCOS", kind)), reference)
        )
        objects += struct.pack("<II", 15, len(packed)) + packed
    stored = path.read_bytes()
    path.write_bytes(stored[:128] + objects + stored[128:] + nameless_column(9, 2, np.zeros(8, "u1")))
    return path


@pytest.mark.parametrize(("variables", "channel"), [({"H": GAINS[..., 0]}, FLAT), (CIR, {})])
def test_a_mat_file_may_also_hold_a_string_a_date_and_a_table(tmp_path, variables, channel):
    wanted = estimate(path := write(tmp_path, "v7", **variables), channel)
    with_objects(path, place="string", taken="datetime", log="table")
    assert np.array_equal(estimate(path, channel), wanted)
    with pytest.raises(ota.InputError, match=r"`log` is not a full array.*`taken` \(datetime\)"):
        facts(path, FLAT | {"variable": "log"})
