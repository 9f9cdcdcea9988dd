import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phy.errors import InputError
from phy.streams import complex_normal, stream
from sim_backend.channels import files
from sim_backend.channels.paths import Paths
from sim_backend.channels.propagation import Propagation
from tests.channels.bench import BENCH, TONES_HZ, error_db, scene

TIMES_S = np.array([0, 0.03])
A = complex_normal(stream(0, "test"), 2, 2, 4, 1, 3, 1)
TAU = stream(0, "test").uniform(0, 2e-6, (2, 4, 3))


def opened(path, network=BENCH):
    return Propagation(scene(network=network, model="file", file=path))


@pytest.mark.parametrize("synthetic_array", [True, False])
@pytest.mark.parametrize("aps_transmit", [True, False])
def test_sionna_rts_arrays_load_either_way_round(tmp_path, synthetic_array, aps_transmit):
    a, tau = A.copy(), TAU.copy()
    a[0, :, 1, :, 2], tau[0, 1, 2] = 0, -1
    wanted = np.einsum(
        "lanp,lnpf->flan", a[:, :, :, 0, :, 0], np.exp(-2j * np.pi * tau[..., None] * TONES_HZ)
    )
    if not synthetic_array:
        tau = np.broadcast_to(tau[:, None, :, None], a.shape[:-1])
    if aps_transmit:
        a, tau = (
            a.transpose(2, 3, 0, 1, 4, 5),
            tau.transpose((1, 0, 2) if synthetic_array else (2, 3, 0, 1, 4)),
        )
    np.savez(tmp_path / "rt.npz", a=a, tau=tau)
    link = opened(tmp_path / "rt.npz")
    for direction in ("uplink", "downlink"):
        assert error_db(link.response(direction, TIMES_S, TONES_HZ), wanted.reshape(1, 52, 4, 4)) < -110
    assert link.mean_gain == pytest.approx((abs(wanted) ** 2).mean((0, 2)).T, rel=0.05)


@pytest.mark.parametrize("network", [BENCH, BENCH | {"clients": 2, "antennas": 1}])
def test_saved_draws_come_back_in_turn(tmp_path, network):
    source, draws, wanted = Propagation(scene(network=network, speed_m_s=2)), {}, {}
    for index in range(2):
        source.start_round(index)
        for direction in ("uplink", "downlink"):
            draws.setdefault(direction, []).append(source.paths(direction))
            wanted[index, direction] = source.response(direction, TIMES_S, TONES_HZ)
    files.save_channel(tmp_path / "twin", **draws)
    link = opened(tmp_path / "twin", network)
    for (index, direction), response in wanted.items():
        link.start_round(index + 4)
        assert error_db(link.response(direction, TIMES_S, TONES_HZ), response) < -110


def test_each_direction_has_its_own_gain(tmp_path):
    files.save_channel(
        tmp_path / "twin.npz", *(Paths(np.full((4, 2, 2, 2), g), np.zeros(2)) for g in (0.5, 0.05))
    )
    link = opened(tmp_path / "twin.npz")
    assert link.mean_gain == pytest.approx(np.ones((4, 2)))
    assert link.gain("downlink") == pytest.approx(np.full((4, 2), 0.01))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": A}, "needs both `a` and `tau`"),
        ({"a": A, "tau": TAU, "tau_downlink": TAU}, "needs both `a_downlink`"),
        ({"a": A, "tau": TAU, "a_dl": A}, r"it holds .*`a_dl` \[2, 2, 4, 1, 3, 1\]"),
        ({"a": A[:, :, :3], "tau": TAU[:, :3]}, "4 clients"),
        ({"a": A[0], "tau": TAU}, "has the shape"),
        ({"a": A.repeat(2, -1), "tau": TAU}, "2 time steps"),
        ({"a": A, "tau": TAU[..., :2]}, "does not fit"),
        ({"a": np.stack([A.real, A.imag]), "tau": TAU}, "out_type"),
        ({"a": A * np.nan, "tau": TAU}, "NaN"),
        ({"a": A * 0, "tau": TAU}, "holds no paths"),
        ({"a": A.astype(object), "tau": TAU}, "pickle"),
        ({"a": A, "tau": TAU * 1e9}, "in seconds"),
        ({"a": np.stack([A, A]), "tau": np.stack([TAU, TAU * 20])}, "cyclic_prefix"),
    ],
)
def test_a_mismatched_file_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "bad.npz")


def test_a_missing_or_huge_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"rt\.npz"):
        opened(tmp_path / "rt.npz")
    np.savez(tmp_path / "rt.npz", a=A, tau=TAU)
    monkeypatch.setattr("sim_backend.arrays.MAX_BYTES", 100)
    with pytest.raises(InputError, match="unpacks"):
        opened(tmp_path / "rt.npz")


@given(st.floats(0, 0.999), st.booleans())
def test_damage_never_gives_another_channel(tmp_path_factory, place, cut):
    path = tmp_path_factory.mktemp("damage") / "rt.npz"
    np.savez_compressed(path, a=A, tau=TAU)
    wanted, data = opened(path).mean_gain, bytearray(path.read_bytes())
    at = int(place * len(data))
    data[at] ^= 0xFF
    path.write_bytes(data[:at] if cut else data)
    try:
        assert np.array_equal(opened(path).mean_gain, wanted)
    except InputError as error:
        assert str(path) in str(error)
